"""The stages of `policy.export`."""
