"""What fairscale's, torchgpipe's and torch's Pipes have in common, on top of our own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.compat.batchnorm import DeferredBatchNorm
from pipe_adapter.keys.layouts import LayerKey
from pipe_adapter.model import options
from pipe_adapter.model.balance import Balance, as_list, parse_balance
from pipe_adapter.model.devices import Devices, parse_devices
from pipe_adapter.model.layers import named_layers
from pipe_adapter.pipe import Pipe
from pipe_adapter.runtime.skip import verify_skippables


class BalanceError(ValueError):
    """Kept for code that imports it. As before, the Pipes raise a plain ValueError."""


class RuntimeValueError(ValueError, RuntimeError):
    """A ValueError of ours, in a place where old code may be catching a RuntimeError."""


class Dialect(Pipe):
    """A pipe whose one child is ``partitions``, which gives it the old libraries' state keys.

    A subclass checks its arguments, groups the layers into stages and calls :meth:`_adopt`.
    """

    exact = False  # They give their old library's numbers.

    def __init__(self, module: nn.Sequential, chunks: Any, checkpoint: Any) -> None:
        super(Pipe, self).__init__()
        self.chunks = options.parse_count(int(chunks), "chunks")
        self.checkpoint = str(checkpoint)
        if self.checkpoint not in options.CHECKPOINT_MODES:
            raise ValueError(
                f"checkpoint must be 'always', 'except_last' or 'never', but it is {checkpoint!r}."
                "\nFor a list of layers, use pipe_adapter.Pipe."
            )
        verify_module(module)
        verify_skippables(module)

    def _adopt(
        self, stages: Sequence[nn.Module], devices: Sequence[torch.device], names: Sequence[str]
    ) -> None:
        """Take on the stages. ``names`` are their layers' names in the plain model."""
        partitions: Any = nn.ModuleList(stages)
        self._set_up(partitions, devices, chunks=self.chunks, checkpoint=self.checkpoint)
        paths = [
            f"partitions.{index}.{slot}"
            for index, stage in enumerate(stages)
            for slot, _ in named_layers(stage)
        ]
        self._keys = [LayerKey(name, path) for name, path in zip(names, paths, strict=True)]
        # Old programs had no batch_dim, so they transpose in a layer of their own.
        modules = (
            m for name, x in zip(names, self, strict=True) for m in x.named_modules(prefix=name)
        )
        if self.chunks > 1:
            options.warn_of_time_first(takewhile(_is_torchs_own, modules), "set pipe.batch_dim = 1")

    def _refuses_unknown_loss(self) -> bool:
        return True  # The old libraries had no train_step, so its loss is the whole batch's.

    def _layer_keys(self) -> list[LayerKey]:
        return self._keys

    def _stages(self) -> Sequence[nn.Module]:
        return self.partitions

    def _forward(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.devices:
            return inputs[0] if len(inputs) == 1 else inputs
        with self._forgetting_a_failed_batch():
            return super()._forward(inputs, kwargs)

    def train_step(self, *inputs: Any, **kwargs: Any) -> Tensor:
        """As :meth:`pipe_adapter.Pipe.train_step`."""
        with self._forgetting_a_failed_batch():
            return super().train_step(*inputs, **kwargs)

    @contextmanager
    def _forgetting_a_failed_batch(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for module in self.modules():
                if isinstance(module, DeferredBatchNorm):
                    module.forget_batch()
            raise

    def _split(self, inputs: Any, kwargs: dict[str, Any], target: Any) -> microbatch.Split:
        # The old Pipes cut each tensor on its own, so (8, ...) may go with a flattened (8 * T,).
        # A square matrix beside a batch of another size is a mask, though, and must not be cut.
        chunks = options.parse_count(self.chunks, "chunks")
        has_square = any(map(_is_square, tree.tensors(inputs, objects=False)))
        strict = chunks > 1 and (has_square or bool(kwargs) or target is not None)
        with also_runtime_error():
            return microbatch.split(
                (inputs, kwargs, target), chunks, self.batch_dim, same_rows=strict
            )

    def _refuse_move(self, device: Any) -> None:
        raise TypeError(
            f"{type(self).__name__} places its own stages, on {[str(d) for d in self.devices]}, so "
            f"it is denied to move it to {device}.\nChoose the devices when you build it."
        )


def _is_torchs_own(named: tuple[str, nn.Module]) -> bool:
    home = str(getattr(named[1].forward, "__module__", None))
    return home.startswith(("torch.nn.", "pipe_adapter.compat."))


def _is_square(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1]


@contextmanager
def also_runtime_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RuntimeValueError(*error.args) from None


def verify_module(module: nn.Sequential) -> None:
    """Raise TypeError if ``module`` is no ``nn.Sequential``, or ValueError if a layer repeats."""
    if not isinstance(module, nn.Sequential):
        raise TypeError(
            f"module must be nn.Sequential to be partitioned, but it is a {type(module).__name__}."
            "\nList its layers in the order in which they run: nn.Sequential(embed, *blocks, head)."
        )
    seen: dict[int, str] = {}
    for name, layer in named_layers(module):
        if layer is None:
            raise ValueError(f"Layer {name!r} is None. Use nn.Identity() to hold its place.")
        if (first := seen.setdefault(id(layer), name)) != name:
            raise ValueError(
                f"module has duplicate children: layers {first!r} and {name!r} are one object.\n"
                "Give each place a layer of its own, or use pipe_adapter.Pipe, which allows this."
            )


def warn_of_ignored_code(module: nn.Sequential, like: type[nn.Sequential] = nn.Sequential) -> None:
    """A pipe runs the layers of ``module`` as ``like`` would, and never calls ``module``."""
    kind = type(module).__name__
    if "forward" in vars(module) or type(module).forward not in (
        nn.Sequential.forward,
        like.forward,
    ):
        warn(
            f"{kind} has a forward of its own, which the pipe ignores, as the old Pipes did. "
            "If that code matters, move it into layers."
        )
    if torch_compat.has_hooks(module):
        warn(
            f"The hooks on this {kind} will not run, as with the old Pipes. "
            "Register them on the pipe, on one of its partitions or on a layer."
        )


def read_layout(
    layers: int, balance: Balance | None, devices: Devices | None
) -> tuple[list[int], list[torch.device]]:
    """Each stage's size and device, from what the old Pipes took as ``balance`` and ``devices``."""
    if balance is None:
        raise ValueError(
            "balance is required. Give the number of layers in each stage, such as balance=[2, 2]."
            "\nbalance_by_time(stages, module, sample) works one out for you."
        )
    sizes = as_list(balance, "balance", "[2, 2]")
    if any(isinstance(size, float) and not size.is_integer() for size in sizes):
        raise ValueError(
            f"balance counts layers, so it must hold whole numbers, but it is {sizes}."
        )
    sizes = [int(size) if isinstance(size, float) else size for size in sizes]  # As in [n / 2] * 2.
    if layers or sizes:
        sizes = parse_balance(sizes, layers)
    with also_runtime_error():
        return sizes, parse_devices(devices, len(sizes))
