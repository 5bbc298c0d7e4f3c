"""The triangular factor: accumulate, merge, solve and refine. Arrays in, arrays out."""
