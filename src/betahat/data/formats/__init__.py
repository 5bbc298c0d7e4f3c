"""A reader for each file format, and the rules that text files and spreadsheets share."""
