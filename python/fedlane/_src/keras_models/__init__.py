"""Keras models, losses, metrics and optimizers, traced by running their own code."""
