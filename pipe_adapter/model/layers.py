"""Check that a model can be cut between its layers, and list them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from pipe_adapter._utils import torch_compat


class Pipeline(nn.Module):
    """The base of every pipe. One that is nested in another keeps its own placement."""

    def __iter__(self) -> Iterator[nn.Module]:
        raise NotImplementedError


def is_plain_sequential(module: Any) -> bool:
    """Whether calling ``module`` is the same as calling its layers one after another."""
    return (
        isinstance(module, nn.Sequential)
        and "forward" not in vars(module)
        and all(
            getattr(type(module), name) is getattr(nn.Sequential, name)
            for name in ("forward", "__call__", "__iter__")
        )
    )


def named_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children of ``module`` in order; ``named_children`` would leave out a repeated one."""
    return list(torch_compat.child_slots(module).items())


def splittable_layers(module: Any) -> list[tuple[str, nn.Module]]:
    """The named layers of ``module``, or an error if cutting it would change what it computes."""
    kind = type(module).__name__
    if not isinstance(module, nn.Sequential):
        raise TypeError(
            f"module must be an nn.Sequential to be split, but it is a {kind}.\n"
            "Use pipe_adapter.apply_pipeline(model), which takes any model, or list its layers in "
            "the order in which they run: nn.Sequential(embed, *blocks, head)."
        )
    if not is_plain_sequential(module):
        raise TypeError(
            f"{kind} has a forward of its own, which splitting would ignore.\n"
            "Use pipe_adapter.apply_pipeline(model), which keeps it, or move that code into layers "
            "and pass nn.Sequential(*module)."
        )
    if torch_compat.has_hooks(module):
        raise ValueError(
            "The module itself has hooks, which splitting would ignore.\n"
            "Register them on the result, or on a layer."
        )
    layers = named_layers(module)
    if not layers:
        raise ValueError("The module has no layers to split. Add at least one.")
    for name, layer in layers:
        if layer is None:
            raise TypeError(f"Layer {name!r} is None. Use nn.Identity() to hold its place.")
    return layers


def adopt_own_state(source: nn.Module, target: nn.Module) -> None:
    """Give ``target`` the mode of ``source``, and any tensors registered on ``source`` itself."""
    target.training = source.training
    for name, parameter in source.named_parameters(recurse=False):
        target.register_parameter(name, parameter)
    for name, buffer in source.named_buffers(recurse=False):
        target.register_buffer(name, buffer, torch_compat.is_persistent(source, name))
