"""The figures that `plot` chooses among: a module for each family of results."""
