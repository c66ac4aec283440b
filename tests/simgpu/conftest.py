"""The simulator cannot be uninstalled, so these tests run only when their folder is named."""

from tests import simgpu

simgpu.install()
