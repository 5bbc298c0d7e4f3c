"""Formulas: text becomes terms, and terms with columns become blocks of X."""
