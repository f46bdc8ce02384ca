"""Raw rows of any format, aligned to the canonical record."""
