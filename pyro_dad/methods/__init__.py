"""Gradient estimators, bounds and the particle posterior. All work on a traced `Trial`, never on Pyro itself."""
