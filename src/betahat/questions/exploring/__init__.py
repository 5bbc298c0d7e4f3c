"""A first look at a table, before any model."""
