"""``transformers.Trainer`` on a pipeline. Importing this package imports transformers."""

from importlib.util import find_spec

if not (find_spec("transformers") and find_spec("accelerate")):
    raise ImportError("PipelineTrainer needs two packages: pip install transformers accelerate")

from pipe_adapter.huggingface.trainer.trainer import PipelineTrainer

__all__ = ["PipelineTrainer"]
