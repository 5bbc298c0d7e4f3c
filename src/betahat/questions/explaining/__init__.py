"""A fit in sentences: what to compare, how large each difference is, and the words for it."""
