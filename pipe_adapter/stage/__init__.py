"""One stage on one micro-batch, in either kind of pipe."""
