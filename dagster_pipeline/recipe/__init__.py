"""The recipe: its typed settings, and how a YAML file becomes them."""
