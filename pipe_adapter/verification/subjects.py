"""What ``verify`` asks of a pipe, and of a model under ``apply_pipeline``."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Binding, with_bindings
from pipe_adapter.batch import microbatch
from pipe_adapter.blocks.api import train_step
from pipe_adapter.blocks.pipeline import BlockPipeline, pipeline_of
from pipe_adapter.pipe import Pipe
from pipe_adapter.verification.dropout import DrawWatch

Inputs = tuple[Any, ...]
Keywords = dict[str, Any]

_PATIENCE = 2.0  # Seconds. A model may have to run its micro-batches one at a time.


class Subject(ABC):
    model: nn.Module
    settings: Any
    """What has ``chunks``, ``checkpoint`` and ``devices``."""
    layers: Sequence[tuple[str, nn.Module]]
    noun: str
    batch_dim = 0

    @property
    def devices(self) -> Sequence[torch.device]:
        return self.settings.devices

    @abstractmethod
    def call(self, inputs: Inputs, kwargs: Keywords) -> Any: ...

    @abstractmethod
    def call_whole(self, inputs: Inputs, kwargs: Keywords) -> Any:
        """Run each layer once, in order, on all of the inputs."""

    @abstractmethod
    def call_overlapping(self, inputs: Inputs, kwargs: Keywords) -> Any:
        """Call it so that a stage starts only when the one before has done another micro-batch.

        That order shows layers which talk through a global, whatever the threads' timing.
        """

    def train_step(self, inputs: Inputs, kwargs: Keywords) -> Tensor:
        return train_step(self.model, *inputs, **kwargs)

    def split(self, inputs: Inputs, kwargs: Keywords, target: Any) -> microbatch.Split:
        return microbatch.split((inputs, kwargs, target), self.settings.chunks, self.batch_dim)

    def _with_one_chunk(self) -> list[Binding]:
        pipes = [vars(module) for module in self.model.modules() if isinstance(module, Pipe)]
        settings = {"chunks": 1, "checkpoint": "never", "_on_side_channel": lambda message: None}
        return [(pipe, *setting) for pipe in pipes for setting in settings.items()]


class PipeSubject(Subject):
    model: Pipe
    noun = "layer"

    def __init__(self, pipe: Pipe) -> None:
        self.model = self.settings = pipe
        self.batch_dim = pipe.batch_dim
        names = (key.name for key in pipe._layer_keys())
        self.layers = list(zip(names, pipe, strict=True))

    def call(self, inputs: Inputs, kwargs: Keywords) -> Any:
        return self.model._forward(inputs, kwargs)  # What a dialect's forward wraps in an RRef.

    def call_whole(self, inputs: Inputs, kwargs: Keywords) -> Any:
        unjoined = vars(self.model), "_join", lambda outputs, batch: outputs[0]
        bindings = [*self._with_one_chunk(), unjoined]
        return with_bindings(bindings, partial(self.call, inputs, kwargs))

    def call_overlapping(self, inputs: Inputs, kwargs: Keywords) -> Any:
        # Under any dispatch mode, the calling thread does the tasks in just that order.
        with DrawWatch(lambda: None):
            return self.call(inputs, kwargs)

    def split(self, inputs: Inputs, kwargs: Keywords, target: Any) -> microbatch.Split:
        return self.model._split(inputs, kwargs, target)


class ModelSubject(Subject):
    noun = "block"

    def __init__(self, model: nn.Module, pipeline: BlockPipeline) -> None:
        self.model, self.settings = model, pipeline
        self.layers = list(pipeline.blocks.items())

    def call(self, inputs: Inputs, kwargs: Keywords) -> Any:
        return self.model.forward(*inputs, **kwargs)

    def call_whole(self, inputs: Inputs, kwargs: Keywords) -> Any:
        with self.settings.unsplit():
            return with_bindings(self._with_one_chunk(), partial(self.call, inputs, kwargs))

    def call_overlapping(self, inputs: Inputs, kwargs: Keywords) -> Any:
        pipeline, devices = self.settings, self.devices
        forward_block, calls = pipeline.forward_block, Counter[str]()
        last = {block.stage: block.name for block in pipeline.block_list}
        is_ahead = {stage: threading.Event() for stage in last}
        is_split = len(self.split(inputs, kwargs, None).pieces) > 1

        def held_back(block: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
            stage = block.stage
            if is_split and stage and devices[stage] not in devices[:stage]:
                is_ahead[stage - 1].wait(_PATIENCE)
                is_ahead[stage - 1].set()
            output = function(*args, **keywords)
            calls[block.name] += 1
            if calls[last[stage]] > 1:
                is_ahead[stage].set()
            return output

        def forward(block: Any, function: Any, *given: Any) -> Any:
            return forward_block(block, partial(held_back, block, function), *given)

        binding = vars(pipeline), "forward_block", forward
        return with_bindings([binding], partial(self.call, inputs, kwargs))


def subject_of(model: Any) -> Subject:
    if isinstance(model, DistributedDataParallel):
        return subject_of(model.module)
    if isinstance(model, nn.Module):
        if (inner := torch_compat.wrapped_by(model)) is not None:
            return subject_of(inner)
        if isinstance(model, Pipe):
            return PipeSubject(model)
        if (pipeline := pipeline_of(model)) is not None:
            return ModelSubject(model, pipeline)
    raise TypeError(
        f"verify needs a pipe in one process or a model under apply_pipeline, not a "
        f"{type(model).__name__}.\nFor a model that holds a pipe, pass the pipe itself. For a "
        "DistributedPipe, verify a small version of the model in one process, with the same chunks."
    )
