"""Files and tables as blocks of columns, and the ways of mapping a function over the blocks."""
