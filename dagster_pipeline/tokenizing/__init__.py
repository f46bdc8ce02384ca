"""The tokenize stage: a table of records becomes a table of examples."""
