"""The pipeline of many processes."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import LossFn, LossOptions, LossScale, LossWeight
from pipe_adapter.batch.microbatch import Batch
from pipe_adapter.blocks.assignment import Placement
from pipe_adapter.blocks.finding import Blocks
from pipe_adapter.distributed import agreement, batches, cutting, generation, loading, norms, world
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.engine import DistributedEngine
from pipe_adapter.distributed.layout import RankLayout, check_devices, identity, stages_per_rank
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.distributed.replicas import Replicated
from pipe_adapter.distributed.request import Request
from pipe_adapter.distributed.save_pretrained import save_pretrained
from pipe_adapter.distributed.state import RankState
from pipe_adapter.exact.checker import Checker
from pipe_adapter.huggingface.empty import complete_empty_model
from pipe_adapter.huggingface.versions import check_versions
from pipe_adapter.keys.layouts import LayerKey, Outline
from pipe_adapter.model import options
from pipe_adapter.model.balance import Balance, as_list, parse_balance
from pipe_adapter.model.devices import Devices
from pipe_adapter.model.layers import is_plain_sequential
from pipe_adapter.runtime.task import ThreadState

# Programs from before the pipe had these attributes may have layers of the same names.
_MAY_NAME_LAYERS = ("exact", "generate", "rng", "save_pretrained")


class DistributedPipe(nn.Module):
    """Run a model as a pipeline over several processes, started with ``torchrun``.

    Every rank runs the same script, and keeps its own layers under the plain model's names::

        pipe = DistributedPipe(model, balance=[2, 2], chunks=8)
        loss = pipe.train_step(x, target=y, loss_fn=loss_fn)

    Args:
        module: An ``nn.Sequential`` or any other model, with values or on the meta device.
        balance: The number of layers, or of blocks, in each stage. None evens out the parameters.
        blocks: The names of the modules that ``balance`` counts, if not those of ``find_blocks``.
        placement: Stages for modules or parameters outside the blocks, by name.
        devices: A device for each rank, or for each rank of a replica. None gives a rank its
            local GPU, or the CPU if there is none.
        chunks: The number of micro-batches that a batch is split into.
        checkpoint: What to recompute in backward, as for :class:`Pipe`.
        batch_dim: The dimension on which inputs are split and outputs are joined.
        schedule: ``"gpipe"`` or ``"1f1b"`` for one stage a rank; ``"interleaved"`` or
            ``"zero_bubble"`` for one or more, dealt out in turn; ``"zero_bubble_v"`` for two.
        rng: With ``"layer"``, random numbers do not depend on how the model is split.
        data_parallel: The number of replicas of the whole pipeline.
        shard: Shard each stage over its replicas with FSDP2, instead of copying it with DDP.
        exact: Check what may be split, and run the rest on the whole batch. With False there is
            no check, and the model sees one micro-batch at a time.
    """

    def __init__(
        self,
        module: nn.Module,
        balance: Balance | None = None,
        *,
        blocks: Blocks | None = None,
        placement: Placement | None = None,
        devices: Devices | None = None,
        chunks: int = 1,
        checkpoint: options.Checkpoint = "except_last",
        batch_dim: int = 0,
        schedule: str = "1f1b",
        rng: str = "stage",
        data_parallel: int = 1,
        shard: bool = False,
        exact: bool = True,
    ) -> None:
        super().__init__()
        everyone = Communicator(world.join(names_devices=devices is not None))
        layered = is_plain_sequential(module) and blocks is None and placement is None
        named: list[Any] | None = None

        def read_arguments() -> dict[str, str]:
            nonlocal named
            named = None if devices is None else as_list(devices, "devices", "[0, 1]")
            self._names = cutting.counted_names(module, blocks, layered=layered)
            check_versions(module)
            complete_empty_model(module)
            self.balance = [] if balance is None else parse_balance(balance)
            self.chunks = options.parse_count(chunks, "chunks")
            self.checkpoint = _parse_checkpoint(checkpoint, self._names, layered=layered)
            self.batch_dim = options.parse_batch_dim(batch_dim)
            self.schedule, self.rng = schedule, options.parse_rng(rng)
            self.data_parallel = options.parse_count(data_parallel, "data_parallel")
            self.exact = options.parse_flag(exact, "exact")
            read = {name: repr(value) for name, value in self._settings().items()}
            return read | {
                "devices": str(named and list(map(str, named))),
                "shard": str(bool(shard)),
                "module": agreement.outline(module),
                "blocks": str(self._names),
                "placement": str(placement),
            }

        agreement.require_same_arguments(everyone.gather("DistributedPipe()", read_arguments))
        # From here on the ranks have the same arguments, so they raise the same errors.
        ranks = everyone.world.size
        stages = max(1, ranks // self.data_parallel) * stages_per_rank(schedule)
        staged = cutting.cut_model(
            module, self._names, self.balance or stages, placement, layered=layered
        )
        self.balance = staged.balance
        layout = RankLayout.fit(self.balance, schedule, self.data_parallel, ranks)
        cutting.check_distributable(staged, sharded=bool(shard) and layout.replicas > 1)
        with everyone.communicating():
            comm = Communicator(everyone.world, layout)

        def find_device() -> tuple[torch.device, str | None]:
            device = layout.device_of(comm.rank, named)
            return device, identity(device)

        check_devices(found := comm.gather("DistributedPipe()", find_device))
        self.replica = comm.replica
        self.device = found[comm.rank][0]
        self.devices = [found[comm.rank_of(stage)][0] for stage in range(layout.stages)]
        self.partitions = tuple(staged.stages[index] for index in layout.stages_of(comm.rank))
        keys = [LayerKey(name, name) for name in self._names]
        self._outline = Outline(module, keys) if layered else None
        # In a list, so that it is not registered: it is in no state dict and has no name.
        self._placeholder = [nn.Parameter(torch.empty(0, device=self.device))]
        self._check_names_are_free(module)
        self._part = ModelPart(staged, comm, self.device, shard=bool(shard))
        self._engine = DistributedEngine(self._part, self.devices)
        self.training = module.training
        torch_compat.child_slots(self).update(torch_compat.child_slots(self._part.module))
        torch_compat.share_own_tensors(self._part.module, self)

    def _check_names_are_free(self, module: nn.Module) -> None:
        for name in torch_compat.child_slots(module):
            if hasattr(self, name) and name not in _MAY_NAME_LAYERS:
                raise ValueError(
                    f"A layer is named {name!r}, which is also an attribute of DistributedPipe. "
                    "Give the layer another name."
                )

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Evaluate the model, without gradients. Every rank of the replica gets the output."""

        def prepare() -> Request:
            request = self._request(inputs, kwargs, None)
            request.state = dataclasses.replace(request.state, grad=False)
            return request

        evaluate = partial(torch_compat.never_compiled(self._engine.evaluate), prepare)
        output = self._checker.explaining(self.balance, evaluate)
        return tree.map_tensors(_refusing_backward, output) if torch.is_grad_enabled() else output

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
        """Add the plain model's gradients to ``.grad``, as :meth:`Pipe.train_step` does.

        Returns this replica's loss. The gradients are those of all replicas' batches together.
        Only a replica's first rank needs the inputs, the keywords and the target.
        """
        is_scaler = isinstance(loss_scale, torch.amp.GradScaler) and loss_scale.is_enabled()

        def prepare() -> Request:
            options.check_can_train(self)
            model = self if self._part.model is None else self._part.model
            options.check_not_shadowed(model, loss_reduction, loss_scale)
            if is_scaler:  # It sets itself up in its first use, which only the last rank has.
                loss_scale.scale(torch.ones((), device=self._part.comm.device))
            loss = LossOptions(loss_fn, loss_weight, loss_reduction, loss_scale)
            request = self._request(inputs, kwargs, target)
            return dataclasses.replace(request, checkpoint=self._checkpoint(), loss=loss)

        train = partial(torch_compat.never_compiled(self._engine.train), prepare)
        loss = self._checker.explaining(self.balance, train)
        self._part.stale.steps += 1
        if is_scaler:
            norms.spread_overflow(self._part, self._placeholder[0])
        return loss

    def generate(self, *inputs: Any, **kwargs: Any) -> Any:
        """The model's own ``generate``. Every rank of the replica calls it, and gets the result."""
        inputs, kwargs = batches.share_arguments(self._part.comm, "generate", (inputs, kwargs))
        run = partial(generation.generate, self._part, *inputs, **kwargs)
        return self._checker.explaining(self.balance, lambda _: run())  # It splits nothing.

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that ``from_pretrained`` loads, or a LoRA adapter. All ranks call it."""
        save_pretrained(self._rank_state(), folder)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of the whole model's gradients, and return that norm."""
        return norms.clip_grad_norm_(self._part, max_norm, norm_type)

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        """As on DDP. While the hook runs, the default process group is this stage's replicas."""
        if not isinstance(self._part.replicas, Replicated):
            raise RuntimeError(
                "A communication hook changes how DDP averages gradients, but this pipe has no DDP."
                "\nBuild it with data_parallel=2 or more, and shard=False."
            )
        self._part.replicas.register_comm_hook(state, hook)

    @property
    def _checker(self) -> Checker:
        return self._engine.checker

    def _request(self, inputs: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> Request:
        if torch_compat.child_slots(self) != torch_compat.child_slots(self._part.module):
            raise RuntimeError(
                "A layer of the pipe was added or replaced after it was built.\n"
                "Change the model first, then build the pipe."
            )
        comm = self._part.comm
        if (
            RankLayout.fit(self.balance, self.schedule, comm.layout.replicas, comm.world.size)
            != comm.layout
        ):
            raise ValueError(
                f"schedule={self.schedule!r} puts the stages on other ranks than they are on.\n"
                "Build the pipe again with that schedule."
            )
        chunks, batch = options.parse_count(self.chunks, "chunks"), None
        if comm.position == 0 or any(v is not None for v in (*inputs, *kwargs.values(), target)):
            batch = Batch((inputs, kwargs, target), self.batch_dim)
        rng, state = options.parse_rng(self.rng), ThreadState.capture([self.device])
        return Request(batch, chunks, self.batch_dim, self.schedule, state, rng, bool(self.exact))

    def _checkpoint(self) -> Any:
        checkpoint = self.checkpoint if self.training else "never"
        if checkpoint in options.CHECKPOINT_MODES:
            return checkpoint
        _parse_checkpoint(checkpoint, self._names, layered=not self._part.replayed)
        layers = [LayerKey(name, name) for name in self._names]
        return options.positions_to_recompute(checkpoint, layers, self.balance)

    def _rank_state(self) -> RankState:
        return RankState(self._part, self._names, self._placeholder[0])

    def _layer_keys(self) -> list[LayerKey]:
        return [LayerKey(name, name) for name in torch_compat.child_slots(self)]

    def _settings(self) -> dict[str, Any]:
        names = ("balance", "chunks", "checkpoint", "batch_dim", "schedule", "rng", "data_parallel")
        return {name: getattr(self, name) for name in (*names, "exact")}

    # As a module.

    def extra_repr(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{settings}\n{self._part.comm.describe(self._part.comm.rank)} on {self.device}"

    def train(self, mode: bool = True) -> "DistributedPipe":
        super().train(mode)
        if self._part.model is not None:
            self._part.model.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DistributedPipe":
        self._part.follow_cast(fn)
        return super()._apply(fn, recurse)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """This rank's parameters, and an empty one if none is trained, as optimizers need one."""
        own = list(super().parameters(recurse))
        if recurse and not any(parameter.requires_grad for parameter in own):
            own.append(self._placeholder[0])
            own[-1].requires_grad_()  # A loop that freezes everything may have met it.
        return iter(own)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load this rank's part from the keys of the plain model or of any old Pipe.

        Call it on every rank. Values are copied whatever ``assign`` is, so that ties hold.
        """
        return loading.load_state_dict(self, self._part, self._outline, state_dict, strict)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "A DistributedPipe is one part of a model, so it cannot be copied or pickled.\n"
            "Use save_checkpoint(path, pipe) or full_state_dict(pipe)."
        )


def _parse_checkpoint(checkpoint: Any, names: list[str], *, layered: bool) -> str | list[str]:
    if not layered and checkpoint not in options.CHECKPOINT_MODES:
        raise ValueError(
            f"checkpoint must be 'always', 'except_last' or 'never', but it is {checkpoint!r}.\n"
            "A list can name only the layers of an nn.Sequential."
        )
    return options.parse_checkpoint(checkpoint, names)


def _refusing_backward(tensor: Tensor) -> Tensor:
    """Without this, a loss made of ``tensor`` and other terms would silently train only those."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    return _NoBackward.apply(tensor.detach().requires_grad_())


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(
            "On a DistributedPipe, pipe(x) only evaluates, so its output has no backward.\n"
            "Train with pipe.train_step(x, target=y, loss_fn=loss_fn)."
        )
