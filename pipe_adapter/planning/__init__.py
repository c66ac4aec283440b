"""Choose a balance, and what to recompute, from each layer's costs."""
