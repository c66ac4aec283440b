"""Find what each layer costs, by running one micro-batch through one layer at a time."""
