"""The simulator itself. Tests use it through :mod:`tests.simgpu`."""
