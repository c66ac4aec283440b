"""What every kind of pipe shares. Nothing here starts a thread or a process."""
