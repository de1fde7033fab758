"""Tasks that read a text in one pass and give vectors, labels or spans."""
