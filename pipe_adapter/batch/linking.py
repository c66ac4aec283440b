"""Keep joined outputs in the graph of the outputs that were computed from them.

In the plain model, the logits come from the hidden states that it also returns. Joined hidden
states are new tensors, which no gradient from the logits would reach::

    parts of hidden ──► parts of logits ──► logits
           └──────────────► hidden ┄┄┄┄┄┄┄┄┄┘   the link

If someone asks for the gradient of ``hidden``, backward works it out from the parts and sends it
over the link. ``hidden`` then passes on only what did not come that way.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch.joining import Path


class Links:
    """One call's. ``dependencies`` has each output's ancestors, and those come first."""

    def __init__(self, dependencies: Mapping[Path, Sequence[Path]]) -> None:
        self._dependencies = dependencies
        self._joined: dict[Path, tuple[Tensor, Sequence[Tensor], int | None]] = {}

    def add(self, path: Path, joined: Tensor, parts: Sequence[Tensor], dim: int | None) -> None:
        if path in self._dependencies and joined.requires_grad:
            self._joined[path] = joined, parts, dim

    def linked(self) -> dict[int, Tensor]:
        """What to return for each joined tensor, by its id."""
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        outputs: dict[Path, tuple[_Output, Tensor]] = {}
        for path in filter(self._joined.__contains__, self._dependencies):
            joined, parts, dim = self._joined[path]
            earlier = [outputs[each] for each in self._dependencies[path] if each in outputs]
            earlier = [pair for pair in earlier if pair[0].dim is not None]
            output = _Output(joined, parts, dim, [each for each, _ in earlier])
            tensor = _Link.apply(output, joined, anchor, *(tensor for _, tensor in earlier))
            output.returned = weakref.ref(tensor)
            outputs[path] = output, tensor
        return {id(self._joined[path][0]): tensor for path, (_, tensor) in outputs.items()}


class _Output:
    """It holds places in the graph, and no values."""

    returned: "weakref.ref[Tensor]"

    def __init__(
        self, joined: Tensor, parts: Sequence[Tensor], dim: int | None, earlier: list["_Output"]
    ) -> None:
        self.edge = torch.autograd.graph.get_gradient_edge(joined)
        self.edges = [torch.autograd.graph.get_gradient_edge(part) for part in parts]
        self.forms = [(part.shape, part.dtype, part.device) for part in parts]
        self.dim, self.device, self.earlier = dim, joined.device, earlier
        self.over_links: dict[int, Tensor] = {}
        """By backward, since one that ends at this output leaves its entry behind."""

    def is_watched(self) -> bool:
        tensor = self.returned()
        return tensor is not None and (
            tensor.retains_grad or torch_compat.has_gradient_hooks(tensor)
        )

    def join(self, gradients: Sequence[Tensor | None]) -> Tensor:
        filled = (
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(gradients, self.forms, strict=True)
        )
        return torch.cat([gradient.to(self.device) for gradient in filled], self.dim or 0)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: _Output, joined: Tensor, anchor: Tensor, *earlier: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.output = output
        return joined.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        output: _Output = ctx.output
        backward = torch_compat.backward_id()
        linked = output.over_links.get(backward)
        output.over_links.clear()
        if gradient is not None and linked is not None:
            gradient = None if gradient is linked else gradient - linked
        # The anchor is left out of a backward that names its inputs, which may be any of these.
        names_inputs = not torch_compat.will_run(ctx.next_functions[1][0])
        wanted = [each for each in output.earlier if names_inputs or each.is_watched()]
        sent: dict[_Output, Tensor] = {}
        if gradient is not None and wanted:
            edges: Any = [edge for each in wanted for edge in each.edges]
            options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
            roots: Any = [output.edge]
            found = iter(
                torch.autograd.grad(roots, edges, [gradient], allow_unused=True, **options)
            )
            for each in wanted:
                sent[each] = part = each.join([next(found) for _ in each.edges])
                before = each.over_links.get(backward)
                each.over_links[backward] = part if before is None else before + part
        return None, gradient, None, *map(sent.get, output.earlier)
