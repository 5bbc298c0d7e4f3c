"""Validation, and searches over terms."""
