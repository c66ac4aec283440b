"""``pipe-adapter run --verify``: verify each pipe of an unchanged script, on its first batch.

This loads as Python starts, so it imports neither torch nor the pipes, which it is handed later.
"""

import functools
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

_done: WeakKeyDictionary[Any, set[tuple[bool, bool]]] = WeakKeyDictionary()
_verifying = threading.Lock()


def _patch_pipes(module: ModuleType, *_: object) -> None:
    def call(pipe: Any, inputs: Any, kwargs: Any) -> None:
        _verify_once(pipe, inputs, kwargs)

    def step(pipe: Any, inputs: Any, kwargs: Any, target: Any, loss: Any) -> None:
        _verify_once(pipe, inputs, kwargs, target, loss)

    _precede(module.Pipe, _forward=call, _train_step=step)


def _patch_models(module: ModuleType, *_: object) -> None:
    def call(pipeline: Any, model: Any, function: Any, inputs: Any, kwargs: Any) -> None:
        if (
            module.active.model is None and module.running_in(pipeline) is None
        ):  # Else it is part of a call.
            _verify_once(model, inputs, kwargs)

    def step(pipeline: Any, model: Any, *given: Any) -> None:
        _verify_once(model, *given)

    _precede(module.BlockPipeline, forward=call, train_step=step)


PATCHES = {"pipe_adapter.pipe": _patch_pipes, "pipe_adapter.blocks.pipeline": _patch_models}
"""What to call on each of these modules, once it has been imported."""


def _precede(cls: type, **checks: Callable[..., None]) -> None:
    def preceded(method: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            check(*args, **kwargs)
            return method(*args, **kwargs)

        return call

    for name, check in checks.items():
        setattr(cls, name, preceded(getattr(cls, name), check))


def _verify_once(
    model: Any, inputs: Any, kwargs: Any, target: Any = None, loss: Any = None
) -> None:
    step = loss is not None
    # A script may evaluate before it trains, which says nothing of its training.
    trains = model.training and import_module("torch").is_grad_enabled()
    kind, done = (step, trains), _done.setdefault(model, set())
    api = import_module("pipe_adapter.verification.api")
    is_nested = import_module("pipe_adapter.runtime.task").current.task is not None
    if kind in done or is_nested or not _verifying.acquire(blocking=False):
        return
    use = "train_step" if step else "call" if trains else "evaluation"
    what = f"{type(model).__name__}'s first {use}"
    try:
        done.add(kind)
        api.compare(model, inputs, kwargs, target, loss)
        outcome = f"{what} gives the plain model's numbers."
    except api.VerificationError:
        raise
    except Exception as error:  # The whole batch may not fit, for one. The script can go on.
        outcome = f"{what} could NOT be verified: {type(error).__name__}: {error}"
    finally:
        _verifying.release()
    print(f"pipe-adapter run --verify: {outcome}", file=sys.stderr, flush=True)
