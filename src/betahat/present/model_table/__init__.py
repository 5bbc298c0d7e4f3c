"""The parts of a table of several models: its rows, its foot, its footnotes and its layouts."""
