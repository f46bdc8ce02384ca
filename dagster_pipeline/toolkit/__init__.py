"""Python faces on the code that the stages use."""
