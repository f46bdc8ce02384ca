"""Finds a source's files, wherever they are, and reads each into rows of JSON text."""
