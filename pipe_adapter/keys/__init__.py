"""The layouts of state keys: the plain model's and those of the old Pipes."""
