"""The tokenizer: resolving it with transformers once, and encoding with it afterwards without transformers."""
