"""Looking at a pipeline: the rows of any stage, and what a build would redo."""
