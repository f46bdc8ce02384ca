"""Where every row came from and what became of it."""
