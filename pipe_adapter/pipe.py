"""The one-process pipeline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipe_adapter import schedules
from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import clipping, microbatch, tree
from pipe_adapter.batch.loss import LossFn, LossOptions, LossScale, LossWeight
from pipe_adapter.exact.checker import Checker
from pipe_adapter.keys.layouts import LayerKey, adopt_keys, adopted
from pipe_adapter.model import options
from pipe_adapter.model.balance import Balance
from pipe_adapter.model.devices import CPU, Devices, parse_device, physical
from pipe_adapter.model.layers import Pipeline, adopt_own_state
from pipe_adapter.model.placement import place, without_moves
from pipe_adapter.pipe_call import PipeCall
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.partitioning import Partitioning
from pipe_adapter.runtime.skip import skip_routes
from pipe_adapter.runtime.task import as_one_argument
from pipe_adapter.runtime.trace import Trace

T = TypeVar("T")
P = TypeVar("P", bound="Pipe")


class Pipe(Pipeline):
    """Run an ``nn.Sequential`` as a pipeline over several devices, in one process.

    The pipe has the outputs, gradients, parameter names and state keys of ``module``::

        pipe = Pipe(model, balance=[2, 2], devices=[0, 1], chunks=8)
        loss_fn(pipe(x), y).backward()

    Args:
        module: The layers in order. They are moved, not copied.
        balance: The number of layers in each stage. None keeps the placement that they have.
        devices: Each stage's device. None gives stage ``i`` GPU ``i``, or the CPU if there is none.
        chunks: The number of micro-batches that a batch is split into.
        checkpoint: What to recompute in backward instead of keeping it: every stage on
            ``"always"`` every micro-batch, all ``"except_last"``, ``"never"``, or a list of
            layer names.
        deferred_batch_norm: Update running statistics once a batch, not once a micro-batch.
        batch_dim: The dimension on which inputs are split and outputs are joined.
        schedule: The order of ``train_step``: ``"gpipe"``, ``"1f1b"``, ``"interleaved"``,
            ``"zero_bubble"`` or ``"zero_bubble_v"``.
        rng: With ``"layer"``, random numbers do not depend on how the model is split.
        exact: Check what may be split, and run the rest on the whole batch. With False there is
            no check, and the model sees one micro-batch at a time.
    """

    partitions: Sequence[nn.Module]
    balance: list[int]
    devices: list[torch.device]
    # The old dialects have no such arguments, and older pickles no such attributes.
    schedule = "1f1b"
    rng = "stage"
    exact = True

    def __init__(
        self,
        module: nn.Sequential,
        balance: Balance | None = None,
        *,
        devices: Devices | None = None,
        chunks: int = 1,
        checkpoint: options.Checkpoint = "except_last",
        deferred_batch_norm: bool = False,
        batch_dim: int = 0,
        schedule: str = "1f1b",
        rng: str = "stage",
        exact: bool = True,
    ) -> None:
        super().__init__()
        parts = self._partitioning = Partitioning(module, balance, devices)
        self._set_up(
            parts.stages,
            parts.devices,
            chunks=options.parse_count(chunks, "chunks"),
            checkpoint=options.parse_checkpoint(checkpoint, parts.names_and_paths()),
            deferred_batch_norm=bool(deferred_batch_norm),
            batch_dim=options.parse_batch_dim(batch_dim),
        )
        schedules.check(schedule, tuple(self.devices))
        self.schedule, self.rng = schedule, options.parse_rng(rng)
        self.exact = options.parse_flag(exact, "exact")
        parts.register_on(self)
        adopt_own_state(module, self)
        place(self.partitions, self.devices, keep_meta=True)

    def _set_up(
        self,
        partitions: Sequence[nn.Module],
        devices: Sequence[torch.device],
        *,
        chunks: int,
        checkpoint: str | list[str],
        deferred_batch_norm: bool = False,
        batch_dim: int = 0,
    ) -> None:
        """Take on a ``Stage`` for each device. Moves nothing, and registers only a ModuleList."""
        skip_routes(list(partitions))
        self.partitions = partitions
        self.balance = [len(torch_compat.child_slots(stage)) for stage in partitions]
        self.devices = list(devices)
        self.chunks = chunks
        self.checkpoint = checkpoint
        self.deferred_batch_norm = deferred_batch_norm
        self.batch_dim = batch_dim
        self._engine = Engine(devices)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run the model. ``inputs`` go to the first layer, a keyword to each that takes it."""
        return torch_compat.never_compiled(self._forward)(inputs, kwargs)

    def _forward(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._calling(lambda call: call.forward(inputs, kwargs))

    def train_step(
        self,
        *inputs: Any,
        target: Any = None,
        loss_fn: LossFn | None = None,
        loss_weight: LossWeight | None = None,
        loss_reduction: str | None = None,
        loss_scale: LossScale = 1.0,
        **kwargs: Any,
    ) -> Tensor:
        """Do what ``loss_fn(pipe(*inputs), target).backward()`` does, faster and in less memory.

        If the loss is a sum or a mean over the batch, each micro-batch's backward starts as soon as
        its forward is through. Any other loss is taken once, of the whole output.

        Args:
            target: Split like an input.
            loss_fn: None takes the model's own loss: a scalar output, or its ``loss`` field.
            loss_weight: Gives what a micro-batch counts for, from its target or ``labels``.
            loss_reduction: ``"sum"`` adds the micro-batches' losses, and ``"mean"`` averages them.
            loss_scale: A number or a ``GradScaler``. It multiplies only the gradients.

        Returns:
            The whole batch's loss, detached.
        """
        options.check_can_train(self)
        schedules.check(self.schedule, tuple(self.devices))
        options.check_not_shadowed(self, loss_reduction, loss_scale)
        loss = LossOptions(loss_fn, loss_weight, loss_reduction, loss_scale)
        return torch_compat.never_compiled(self._train_step)(inputs, kwargs, target, loss)

    def _train_step(self, inputs: Any, kwargs: Any, target: Any, loss: LossOptions) -> Tensor:
        return self._calling(lambda call: call.train_step(inputs, kwargs, target, loss))

    def _calling(self, use: Callable[[PipeCall], T]) -> T:
        return self._checker.explaining(self.balance, lambda found: use(PipeCall(self, found)))

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self._engine)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of all stages' gradients, and return it, on the last device."""
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        total = clipping.total_norm(gradients, norm_type, physical(self.devices[-1]))
        clipping.clip_(gradients, max_norm, total)
        return total

    def trace(self) -> AbstractContextManager[Trace]:
        """Record every task. The result has ``summary()``, ``save(path)`` and ``spans``."""
        return self._engine.tracing()

    # How a call is split, run and joined when it is not checked. The old dialects override these.

    def _split(self, inputs: Any, kwargs: dict[str, Any], target: Any) -> microbatch.Split:
        chunks = options.parse_count(self.chunks, "chunks")
        return microbatch.split((inputs, kwargs, target), chunks, self.batch_dim)

    def _join(self, outputs: list[Any], batch: microbatch.Split) -> Any:
        if type(outputs[0]) is tuple:
            batch.dims.update(dict.fromkeys(map(id, _recurrent_state(self[-1], outputs[0])), 1))
        return batch.join(outputs)

    def _arguments(self, inputs: tuple[Any, ...]) -> Callable[[Any], tuple[Any, ...]]:
        """What turns a layer's output into the next one's arguments, in a call with ``inputs``."""
        return as_one_argument

    def _refuses_unknown_loss(self) -> bool:
        """Whether an unchecked own loss that is no plain mean or sum is an error."""
        return self.exact

    def _layer_keys(self) -> list[LayerKey]:
        return self._partitioning.keys

    def _stages(self) -> Sequence[nn.Module]:
        return self._partitioning.synchronised_with(self)

    def _layer(self, stage: int, slot: str) -> nn.Module:
        if "_partitioning" in vars(self):
            self._partitioning.synchronise(self, stage, [slot])
        holder = self.partitions[stage]
        return torch_compat.child_slots(torch_compat.wrapped_by(holder) or holder)[slot]

    # As a sequence of layers, like the module that it was made from.

    def __len__(self) -> int:
        return sum(self.balance)

    def __iter__(self) -> Iterator[nn.Module]:
        for stage in self._stages():
            yield from torch_compat.child_slots(torch_compat.wrapped_by(stage) or stage).values()

    def __getitem__(self, index: int) -> nn.Module:
        if isinstance(index, slice):
            return list(self)[index]
        return self._layer(*self._slots[index])

    @cached_property
    def _slots(self) -> list[tuple[int, str]]:
        """Each layer's stage, and its name there."""
        stages = [torch_compat.wrapped_by(stage) or stage for stage in self.partitions]
        return [
            (i, slot) for i, stage in enumerate(stages) for slot in torch_compat.child_slots(stage)
        ]

    def __repr__(self) -> str:
        lines = [
            f"chunks={self.chunks}, checkpoint={self.checkpoint!r}, batch_dim={self.batch_dim}"
        ]
        layers = zip(self._layer_keys(), self, strict=True)
        for index, (stage, device) in enumerate(zip(self._stages(), self.devices, strict=True)):
            count = sum(p.numel() for p in stage.parameters() if not nn.parameter.is_lazy(p))
            lines.append(f"stage {index} on {device}: {count:,} parameters")
            for _, (key, layer) in zip(range(self.balance[index]), layers, strict=False):
                lines.append(f"  ({key.name}): {_one_line(layer)}")
        return "\n  ".join([f"{type(self).__name__}(", *lines]) + "\n)"

    # As a module.

    def train(self: P, mode: bool = True) -> P:
        super().train(mode)
        for stage in self.partitions:
            stage.training = mode
        return self

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Replace a layer. A new one is an error, since it would belong to no stage."""
        if type(self).forward is Pipe.forward and name not in torch_compat.child_slots(self):
            raise TypeError(
                f"A pipe's layers are fixed when it is built, so {name!r} would be saved but never "
                "run.\nAdd it to the nn.Sequential and build the pipe again, or put the pipe in "
                f"another: nn.Sequential(pipe, {name})."
            )
        super().add_module(name, module)

    def _apply(self: P, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> P:
        # A module that holds the pipe comes here without going through `to`.
        return super()._apply(without_moves(fn), *args, **kwargs)

    def to(self: P, *args: Any, **kwargs: Any) -> P:
        """Cast to another dtype. A move to another device is a TypeError."""
        if (device := torch_compat.move_target(*args, **kwargs)) is not None:
            self._refuse_move(device)
        return super().to(*args, **kwargs)

    def cuda(self: P, device: Any = None) -> P:
        self._refuse_move(torch.device("cuda") if device is None else device)
        return self

    def cpu(self: P) -> P:
        self._refuse_move(CPU)
        return self

    def _refuse_move(self, device: Any) -> None:
        try:
            stays = set(map(physical, self.devices)) == {physical(parse_device(device))}
        except ValueError:
            stays = False
        if not stays:
            raise TypeError(
                f"A pipe keeps its stages on {[str(d) for d in self.devices]}, so it cannot move "
                f"to {device}.\nBuild a new one with other devices=, or take full_state_dict(pipe) "
                "for a copy of its weights on the CPU."
            )

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load the keys of the plain model or of any old Pipe, saved with any balance."""
        own = adopted(self, self._layer_keys(), state_dict)
        return super().load_state_dict(own, *args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # A model that holds the pipe comes here without going through `load_state_dict`.
        adopt_keys(self, self._layer_keys(), state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _recurrent_state(last: nn.Module, output: tuple[Any, ...]) -> list[Tensor]:
    """The state that a last recurrent layer returns has its batch on dimension 1, always."""
    while type(last) is nn.Sequential and len(last):
        last = last[-1]
    if type(last).forward not in (nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward):
        return []
    return [tensor for tensor in tree.tensors(output[1:]) if tensor.dim() == 3]


def _one_line(layer: nn.Module) -> str:
    text = repr(layer)
    return text if "\n" not in text else f"{type(layer).__name__}(...)"
