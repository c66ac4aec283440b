"""Run any model's own forward as a pipeline, on a thread for each micro-batch."""
