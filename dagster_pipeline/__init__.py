"""Tokenloom: raw LLM training data to tokenized, packed, split data sets, from one YAML recipe."""
