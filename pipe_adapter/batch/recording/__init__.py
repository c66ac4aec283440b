"""See what a loss does while it is computed, and read from that how to weigh it."""
