"""The only layer that runs the user's model. It yields pure, batched functions of one trial."""
