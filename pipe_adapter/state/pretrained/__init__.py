"""Hugging Face folders, of which each rank reads and writes only its own tensors."""

from pipe_adapter.state.pretrained.files import is_pretrained_folder
from pipe_adapter.state.pretrained.reading import load_pretrained
from pipe_adapter.state.pretrained.saving import save_pretrained

__all__ = ["is_pretrained_folder", "load_pretrained", "save_pretrained"]
