"""LLaMA-Factory training configs and their dataset_info.json, read as recipes."""
