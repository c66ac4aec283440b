"""Where each layer lives: balance, devices, placement and tied tensors."""
