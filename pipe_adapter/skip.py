"""Skip connections between the layers of a pipe, or of a plain ``nn.Sequential``."""

from pipe_adapter.runtime.skip import Namespace, pop, skippable, stash, verify_skippables

__all__ = ["Namespace", "pop", "skippable", "stash", "verify_skippables"]
