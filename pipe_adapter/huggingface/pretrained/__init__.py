"""Hugging Face folders, of which each rank reads and writes only its own tensors."""
