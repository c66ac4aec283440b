"""The kit for a real GPU: ``make test-gpu``. It needs only torch and pytest.

Named after the simulator's folder, as in ``pytest tests/simgpu tests/gpu``, it runs on that.
"""
