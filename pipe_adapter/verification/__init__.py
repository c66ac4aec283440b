"""``verify``: find out by one run whether a model or a loss depends on how the batch is cut."""
