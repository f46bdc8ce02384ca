"""Finding the rows that belong together, and turning a group into new rows."""
