"""The nine stages. Each is a function of the run that makes tasks from the recipe and from the stages before it."""
