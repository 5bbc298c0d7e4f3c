"""Confounding: adjustment, treatment effects, and sensitivity to what was not measured."""
