"""Model and optimizer state under the plain model's names, and the files that hold it."""
