"""Predictors set to chosen values: marginal means, their contrasts, and slopes."""
