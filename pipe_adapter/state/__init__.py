"""Model and optimizer state under the plain model's names, and the files that hold it."""

from pipe_adapter.state.checkpoint import load_checkpoint, save_checkpoint
from pipe_adapter.state.convert import convert_state_dict
from pipe_adapter.state.full import full_optimizer_state_dict, full_state_dict

__all__ = [
    "convert_state_dict",
    "full_optimizer_state_dict",
    "full_state_dict",
    "load_checkpoint",
    "save_checkpoint",
]
