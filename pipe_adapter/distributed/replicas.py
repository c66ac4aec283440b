"""Average the replicas' gradients once a step, with torch's DDP or FSDP2.

Wrapped around a stage, both expect a step's last backward to reach every parameter. It does not
under zero-bubble, nor with a micro-batch of weight 0 or a branch not taken. So they wrap a module
that only holds the parameters, and that has a forward and backward of its own after the schedule.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipe_adapter._utils.torch_compat import has_gradient_hooks
from pipe_adapter.distributed import control
from pipe_adapter.distributed.communicator import Communicator

Gradients = dict[Tensor, Tensor]


class Single:
    """No data parallelism. The other kinds fill in what they need."""

    def check(self) -> None:
        """Raise if the layers are in a state that would give wrong gradients."""

    @contextmanager
    def whole_parameters(self) -> Iterator[None]:
        yield

    def reduce(self, collected: Gradients, reached: Collection[Tensor]) -> None:
        """Add ``collected`` to ``.grad`` and average. Some replica ``reached`` these parameters."""
        if collected:
            torch.autograd.backward(list(collected), list(collected.values()))


class Replicated(Single):
    def __init__(self, layers: nn.Module, comm: Communicator) -> None:
        self._layers = layers
        self._comm = comm
        self._group = comm.dp_group
        self._hook: tuple[Any, Callable[..., Any]] | None = None
        self._built: tuple[list[Any], DistributedDataParallel] | None = None

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        if self._hook is not None:
            raise RuntimeError("A pipe takes one communication hook, and this one has one already.")
        if state is dist.group.WORLD:
            state = self._group
        elif getattr(state, "process_group", None) is dist.group.WORLD:
            state.process_group = self._group
        if (ddp := self._ddp()) is not None:
            ddp.register_comm_hook(state, hook)
        self._hook = state, hook

    def reduce(self, collected: Gradients, reached: Collection[Tensor]) -> None:
        for parameter in _with_sparse_gradients(self._layers):
            if parameter in collected:
                torch.autograd.backward(parameter, collected.pop(parameter))
            if parameter in reached:
                parameter.grad = _average_sparse(parameter, self._comm)
        if (ddp := self._ddp()) is None:
            return
        trained = list(ddp.parameters())
        for parameter in filter(has_gradient_hooks, trained):
            if parameter not in collected and parameter.grad is None:  # A hook cannot take None.
                collected[parameter] = torch.zeros_like(parameter)
        unreached = [p for p in trained if p not in reached and p.grad is None]
        with _as_world(self._group) if self._hook else nullcontext():
            ddp.require_backward_grad_sync = True
            ddp(collected.get).backward()
            ddp.require_backward_grad_sync = False
        for parameter in unreached:
            parameter.grad = None

    def _ddp(self) -> DistributedDataParallel | None:
        """Built anew after a cast or a freeze, which DDP would not notice."""
        sparse = set(_with_sparse_gradients(self._layers))
        trained = [p for p in self._layers.parameters() if p.requires_grad and p not in sparse]
        forms = [(id(p), p.dtype) for p in trained]
        if not trained:
            return None
        if self._built is None or self._built[0] != forms:
            self._built = None
            holder = _ParameterHolder([nn.ParameterList(trained)])
            ddp = DistributedDataParallel(holder, process_group=self._group, init_sync=False)
            ddp.require_backward_grad_sync = False  # A step's own backwards go past it.
            if self._hook is not None:
                ddp.register_comm_hook(*self._hook)
            self._built = forms, ddp
        return self._built[1]


class Sharded(Single):
    """Parameters are whole during a call, as in torch's own pipelines, and sharded in between."""

    def __init__(self, layers: nn.Module, blocks: Sequence[str], comm: Communicator) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        mesh = DeviceMesh.from_group(comm.dp_group, comm.device.type)
        self._layers = layers
        self._holders: list[Any] = [
            fully_shard(_ParameterHolder(part), mesh=mesh, reshard_after_forward=False)
            for part in _independent_parts(_units(layers, set(blocks)))
        ]
        self._forms = self._current_forms()

    @staticmethod
    def check_shardable(layers: nn.Module) -> None:
        for name, parameter in layers.named_parameters():
            if parameter.dim() == 0:
                raise ValueError(
                    f"FSDP2 cannot shard the parameter {name}, which has no dimensions.\n"
                    "Give it the shape (1,), or use shard=False."
                )
            if not parameter.is_contiguous():
                raise ValueError(
                    f"FSDP2 cannot shard the parameter {name}, which is not contiguous.\n"
                    "Use the default memory format, or shard=False."
                )
            if has_gradient_hooks(parameter):
                raise ValueError(
                    f"The parameter {name} has a gradient hook, but FSDP2 replaces it with another."
                    "\nChange its .grad after train_step, or use shard=False."
                )
        if _with_sparse_gradients(layers):
            raise ValueError(
                "FSDP2 cannot shard sparse gradients. Use sparse=False or shard=False."
            )

    def check(self) -> None:
        self.check_shardable(self._layers)
        if self._current_forms() != self._forms:
            raise RuntimeError(
                "Parameters were cast, added or replaced after they were sharded.\n"
                "Make that change to the model before building the pipe."
            )

    def _current_forms(self) -> list[Any]:
        return [(id(p), p.dtype) for p in self._layers.parameters()]

    @contextmanager
    def whole_parameters(self) -> Iterator[None]:
        for holder in self._holders:
            holder.unshard()
        whole = list(self._layers.parameters())
        try:
            yield
        finally:
            for parameter in whole:
                parameter.grad = None  # Only a step that failed leaves one.
            for holder in self._holders:
                holder.reshard()

    def reduce(self, collected: Gradients, reached: Collection[Tensor]) -> None:
        # FSDP2 reduces the parameters that have a gradient, so all replicas need the same ones.
        for parameter in reached:
            if parameter not in collected and parameter.grad is None:
                collected[parameter] = torch.zeros_like(parameter)
        for holder in self._holders:
            if any(parameter in reached for parameter in holder.parameters()):
                holder(collected.get).backward()


class _ParameterHolder(nn.Module):
    """Its backward reaches each of its parameters, and adds the gradient given for it, if any."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        for index, layer in enumerate(layers):
            self.add_module(f"layer{index}", layer)

    def forward(self, gradients: Callable[[Tensor], Tensor | None]) -> Tensor:
        trained = [p for p in self.parameters() if p.requires_grad]
        return _Deliver.apply(list(map(gradients, trained)), *trained)


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return None, *gradients


@contextmanager
def _as_world(group: Any) -> Iterator[None]:
    """A hook that names no group means the replicas, as it does without a pipeline."""
    world, dist.group.WORLD = dist.group.WORLD, group
    try:
        yield
    finally:
        dist.group.WORLD = world


def _units(module: nn.Module, blocks: Collection[str], path: str = "") -> Iterator[nn.Module]:
    """The blocks, and the outermost modules beside them that have parameters of their own."""
    if path in blocks or list(module.parameters(recurse=False)):
        yield module
        return
    for name, child in module.named_children():
        yield from _units(child, blocks, f"{path}.{name}" if path else name)


def _independent_parts(layers: Iterable[nn.Module]) -> list[list[nn.Module]]:
    """The layers that have parameters, each alone or with those to which it is tied."""
    parts: list[tuple[list[nn.Module], set[Tensor]]] = []
    for layer in layers:
        members, held = [layer], set[Tensor](layer.parameters())
        for other in [part for part in parts if part[1] & held]:
            parts = [part for part in parts if part is not other]
            members, held = other[0] + members, other[1] | held
        if held:
            parts.append((members, held))
    return [members for members, _ in parts]


def _with_sparse_gradients(layers: nn.Module) -> list[Tensor]:
    tables = (m for m in layers.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return list(dict.fromkeys(m.weight for m in tables if m.sparse and m.weight.requires_grad))


def _average_sparse(parameter: Tensor, comm: Communicator) -> Tensor:
    """Gather the rows that each replica used, since NCCL has no sparse all-reduce."""
    gradient, replicas = parameter.grad, len(comm.dp_ranks)
    if gradient is None:
        no_rows = parameter.new_empty((1, 0), dtype=torch.long)
        gradient = _sparse_like(parameter, no_rows, parameter.detach()[:0])
    gradient = gradient.coalesce() if gradient.is_sparse else gradient
    own = len(gradient.values()) if gradient.is_sparse else None
    counts: list[Any] = control.all_gather(own, comm.dp_control)
    if None in counts:  # Another use of the weight, such as a tied head, made it dense.
        gradient = gradient.to_dense().contiguous()
        dist.all_reduce(gradient, group=comm.dp_group)
        return gradient / replicas

    def gathered(rows: Tensor) -> Tensor:
        padded = rows.new_zeros((max(*counts, 1), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, comm.dp_group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    indices, values = gathered(gradient.indices()[0]), gathered(gradient.values() / replicas)
    return _sparse_like(parameter, indices[None], values).coalesce()


def _sparse_like(parameter: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
