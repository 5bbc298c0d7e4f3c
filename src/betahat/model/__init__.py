"""Fitting: from a formula and data to a `Fit`, which predicts, updates and saves."""
