"""Looking at a pipeline: the rows of any stage, decoded examples, and what a build would redo."""
