"""A client's questions, answered in the data's units."""
