"""Nested values, and splitting, joining and weighing micro-batches."""
