"""Replacing an output whole or not at all."""
