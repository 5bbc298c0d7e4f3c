"""Validation, searches over terms, and shrinkage."""
