"""Tell whether a pipe is inside DDP, whose averaging ``train_step`` would go past."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

_WRAPPERS = "pipe_adapter_wrappers"


def refuse_ddp(parameters: Iterable[Tensor]) -> None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    trained = next((p for p in parameters if p.requires_grad and not is_lazy(p)), None)
    wrappers = () if trained is None else _wrappers_of(trained)
    if any(ddp is not None and ddp.require_backward_grad_sync for ddp in wrappers):
        raise RuntimeError(
            "This pipe is inside DistributedDataParallel, which train_step goes past, so the "
            "gradients would not be averaged.\nUse DistributedPipe(..., data_parallel=...), or "
            "call the wrapper: loss_fn(ddp(x), target).backward()."
        )


def _wrappers_of(parameter: Tensor) -> list[DistributedDataParallel | None]:
    """DDP leaves no mark on a model, so we search for it; but only once, and only on a clue.

    The clue is that the node which adds to ``.grad`` lives on, as it does while DDP holds it.
    """
    _notes(parameter).setdefault(_WRAPPERS, None)
    notes = _notes(parameter)
    if notes.get(_WRAPPERS, ()) is None:
        found = [o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)]
        holding = [ddp for ddp in found if any(p is parameter for p in ddp.parameters())]
        notes[_WRAPPERS] = list(map(weakref.ref, holding))
    return [reference() for reference in notes.get(_WRAPPERS, ())]


def _notes(parameter: Tensor) -> dict[str, Any]:
    view: Any = parameter.view_as(parameter).grad_fn
    return view.next_functions[0][0].metadata
