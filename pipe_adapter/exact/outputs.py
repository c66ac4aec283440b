"""Find out how the micro-batches' outputs make up the whole batch's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter.batch import tree
from pipe_adapter.batch.joining import JoinRule, Path
from pipe_adapter.exact.rounding import Sample
from pipe_adapter.huggingface import caches


def flattened(value: Any, path: Path = (), parents: tuple[int, ...] = ()) -> dict[Path, Any]:
    """``value`` and all that it holds, by their paths."""
    found = {path: value}
    items = vars(value) if caches.is_cache(value) else tree.children(value)
    for key, item in items.items() if items and id(value) not in parents else ():
        found |= flattened(item, (*path, key), (*parents, id(value)))
    return found


def tensors_in(value: Any) -> dict[Path, Tensor]:
    return {path: item for path, item in flattened(value).items() if isinstance(item, Tensor)}


def name_of(path: Any) -> str:
    return "output" + "".join(f"[{key!r}]" for key in path)


class Outline:
    """What is kept of an output to compare another with."""

    def __init__(self, output: Any) -> None:
        items = flattened(output)
        self.samples = {p: Sample.of(item) for p, item in items.items() if isinstance(item, Tensor)}
        self.lengths = {p: len(item) for p, item in items.items() if type(item) in (list, tuple)}
        self.atoms = {p: x for p, x in items.items() if isinstance(x, int | float | str | None)}

    def other_atom(self, other: "Outline") -> Path | None:
        """The path of a value that is no tensor, and that differs in ``other``."""
        paths = self.atoms.keys() | other.atoms.keys()
        return next((p for p in paths if repr(self.atoms.get(p)) != repr(other.atoms.get(p))), None)


def join_rules(
    whole: Outline, parts: Sequence[Any], scalar_rule: Callable[[Path, list[Tensor]], JoinRule]
) -> dict[Path, JoinRule]:
    """The rules that make the shapes of ``parts`` add up to those of ``whole``."""
    rules: dict[Path, JoinRule] = {}
    flat = list(map(flattened, parts))
    skipped: list[Path] = []
    for path, first in flat[0].items():
        items: list[Any] = [each.get(path) for each in flat]
        if any(path[: len(start)] == start for start in skipped):
            continue
        if isinstance(first, PackedSequence) or caches.is_cache(first):
            skipped.append(path)  # The joiner knows these.
        elif path in whole.lengths and all(type(item) is type(first) for item in items):
            lengths = list(map(len, items))
            has_items = sum(lengths) == whole.lengths[path] and lengths[0] != whole.lengths[path]
            rules[path] = "items" if has_items else "fields"
            skipped += [path] * has_items
        elif path in whole.samples and all(isinstance(item, Tensor) for item in items):
            shape = whole.samples[path].shape
            sizes = zip(shape, *(item.shape for item in items), strict=False)
            dims = (dim for dim, each in enumerate(sizes) if len(set(each)) > 1)
            is_scalar = first.is_floating_point() and {item.numel() for item in items} == {1}
            is_scalar &= math.prod(shape) == 1
            rules[path] = scalar_rule(path, items) if is_scalar else next(dims, "same")
    return rules


def dependencies(output: Any) -> dict[Path, list[Path]]:
    """For each returned tensor, the others that it was computed from, with those first."""
    items = flattened(output)
    inside = [path for path, item in items.items() if caches.is_cache(item)]
    tensors = {
        path: item
        for path, item in items.items()
        if isinstance(item, Tensor) and item.requires_grad
        if not any(path[: len(start)] == start for start in inside)
    }
    if len(tensors) < 2 or not torch_compat.RESUMES_BACKWARD:
        return {}
    nodes = {path: torch.autograd.graph.get_gradient_edge(t).node for path, t in tensors.items()}
    paths = {node: path for path, node in reversed(nodes.items())}
    found: dict[Path, list[Path]] = {}

    def ancestors(path: Path) -> list[Path]:
        if path not in found:
            behind = list(nodes_behind([tensors[path]], paths.keys() - {nodes[path]}))
            nearest = {paths[n] for each in behind for n, _ in each.next_functions if n in paths}
            earlier = [each for near in nearest for each in (*ancestors(near), near)]
            found[path] = list(dict.fromkeys(earlier))
        return found[path]

    for path in paths.values():
        ancestors(path)
    return found if any(found.values()) else {}


def random_gradient(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """A gradient that differs from row to row, and is cheap to make on any device."""
    if not tensor.dim():
        return torch.ones_like(tensor)
    shapes = [(*tensor.shape[:-1], 1), tensor.shape[-1:]] if tensor.dim() > 1 else [tensor.shape]
    factors = (torch.randn(shape, generator=generator, device="cpu") for shape in shapes)
    return math.prod(factor.to(tensor.device, tensor.dtype) for factor in factors)  # type: ignore[return-value]


def row_sample(output: Any, rows: int, batch_dim: int) -> Tensor | None:
    """Some values of each row of the first float tensor in ``output`` that has rows."""
    found = [
        tensor
        for tensor in tree.tensors(output, objects=False)
        if tensor.is_floating_point() and not tensor.is_nested and tensor.layout == torch.strided
        if -tensor.dim() <= batch_dim < tensor.dim() and tensor.size(batch_dim) == rows
    ]
    if not found:
        return None
    by_row = found[0].movedim(batch_dim, 0).reshape(rows, -1)
    return by_row[:, :: by_row.size(1) // 4096 | 1].clone()
