"""Checks of a fit: influence, collinearity and the assumptions."""
