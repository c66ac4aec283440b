"""Find a model's blocks: the repeated modules between which it can be cut."""

import difflib
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from pipe_adapter.model.layers import named_layers

Blocks = str | Iterable[str]

_Named = Iterator[tuple[str, nn.Module]]


def find_blocks(model: nn.Module) -> list[str]:
    """Return the names of the blocks of ``model``, in the order in which ``balance`` counts them.

    They are the items of its outermost lists of layers, such as ``model.layers.0``. The list is
    empty if the model has none.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
    for is_stack in (_repeats_composite_modules, _is_list):
        first_names: dict[nn.Module, str] = {}
        for name, block in _search(model, "", is_stack):
            first_names.setdefault(block, name)
        if first_names:
            return list(first_names.values())
    return []


def parse_blocks(model: nn.Module, blocks: Blocks | None) -> list[str]:
    """Return the names that ``blocks=`` stands for: at least one, and none inside another."""
    if blocks is None:
        if names := find_blocks(model):
            return names
        example = [name for name, _ in model.named_children()]
        raise ValueError(
            f"{type(model).__name__} has no ModuleList or Sequential of layers to cut between.\n"
            f"Name the modules in the order in which they run, for example blocks={example}."
        )
    given = list(blocks) if isinstance(blocks, Iterable) and not isinstance(blocks, str) else blocks
    found: dict[nn.Module, str] = {}
    for path in given if isinstance(given, list) else [given]:
        module = submodule(model, path, "blocks")
        is_stack = isinstance(given, str) and _is_list(module)
        for name, block in _items(module, path) if is_stack else _callables(module, path):
            if found.setdefault(block, name) != name:
                raise ValueError(f"blocks names one module as {found[block]!r} and as {name!r}.")
    names = list(found.values())
    if not names:
        raise ValueError("blocks names no module. Leave it out to use find_blocks(model).")
    for name in names:
        if outer := next((path for path in parents(name) if path in names), None):
            raise ValueError(f"blocks names {name!r}, which is inside {outer!r}. Keep one of them.")
    return names


def submodule(model: nn.Module, name: object, argument: str) -> nn.Module:
    """The module that the user's ``argument`` calls ``name``."""
    if not isinstance(name, str):
        raise TypeError(
            f"{argument} takes modules' names, as model.named_modules() gives them, "
            f"but it holds a {type(name).__name__}."
        )
    try:
        if name:
            return model.get_submodule(name)
    except AttributeError:
        pass
    close = difflib.get_close_matches(name, [path for path, _ in model.named_modules()], n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "model.named_modules() lists the names."
    raise ValueError(f"{argument} names {name!r}, but the model has no such submodule.\n{hint}")


def parents(name: str) -> Iterator[str]:
    """``"a.b"``, then ``"a"``, then ``""``, for ``"a.b.c"``."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _search(module: nn.Module, path: str, is_stack: Callable[[nn.Module], bool]) -> _Named:
    if is_stack(module):
        yield from _items(module, path)
    else:
        for name, child in _children(module, path):
            yield from _search(child, name, is_stack)


def _children(module: nn.Module, path: str) -> _Named:
    for name, child in named_layers(module):
        if child is not None:
            yield f"{path}.{name}" if path else name, child


def _items(stack: nn.Module, path: str) -> _Named:
    for name, child in _children(stack, path):
        yield from _callables(child, name)


def _callables(module: nn.Module, path: str) -> _Named:
    """A list has no forward, so its items stand for it."""
    if type(module).forward is nn.Module.forward and isinstance(
        module, nn.ModuleList | nn.ModuleDict
    ):
        yield from _items(module, path)
    else:
        yield path, module


def _is_list(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):
        return all(key.isdigit() for key in module)
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _repeats_composite_modules(module: nn.Module) -> bool:
    """Tell a stack of layers from a list of embeddings, or from an MLP."""
    if not _is_list(module):
        return False
    items = list(module.children())
    if isinstance(module, nn.Sequential) and (len(items) < 2 or len(set(map(type, items))) > 1):
        return False
    return any(named_layers(item) for item in items)
