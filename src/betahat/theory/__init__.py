"""The theory of the linear model, runnable."""
