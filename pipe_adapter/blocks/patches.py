"""What takes the place of a method on an instance of the user's.

A hook would miss a direct ``block.forward(x)``, and a closure would not survive pickling.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from pipe_adapter.blocks import compiling

BLOCK_HANDLER = "forward_block"
"""Only a block's forward is compiled. The code between blocks pauses its thread."""


class Handlers(Protocol):
    """A pipeline, which has a method for each patch's ``handler``."""

    model: nn.Module


class Patch:
    """Calls ``getattr(pipeline, handler)(module, *extra, original, args, kwargs)``."""

    def __init__(
        self, pipeline: Handlers, module: nn.Module, name: str, handler: str, *extra: Any
    ) -> None:
        self._pipeline: Handlers | None = pipeline
        self._module = module
        self._handler = handler
        self._extra = extra
        self._previous = vars(module).get(name)
        self.__name__ = self.__qualname__ = name
        vars(module)[name] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original, for ``inspect.signature``, by which ``Trainer`` picks its columns."""
        return self._previous or getattr(type(self._module), self.__name__).__get__(self._module)

    @property
    def __code__(self) -> Any:
        """``torch.export`` asks for it."""
        return inspect.unwrap(self.__wrapped__).__code__

    @compiling.skip_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiling.stop_tracing()
        callback = compiling.swap_callback(None)
        try:
            function = self.__wrapped__
            if callback is not None and (self._pipeline is None or self._handler == BLOCK_HANDLER):
                function = compiling.compiled_by(callback, function)
            if self._pipeline is None:
                return function(*args, **kwargs)
            handler = getattr(self._pipeline, self._handler)
            return handler(self._module, *self._extra, function, args, kwargs)
        finally:
            compiling.swap_callback(callback)

    def remove(self) -> None:
        """If another library has wrapped this since, it stays, and only passes calls on."""
        self._pipeline, self._extra = None, ()
        state = vars(self._module)
        if state.get(self.__name__) is self:
            del state[self.__name__]
            if self._previous is not None:
                state[self.__name__] = self._previous

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a part, such as peft makes of a head, is plain, and brings no model along."""
        if self._pipeline is None or id(self._pipeline.model) not in memo:
            return copy.deepcopy(self.__wrapped__, memo)
        other = memo[id(self)] = object.__new__(Patch)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other


def shallow_copy(model: nn.Module) -> nn.Module:
    """What ``copy.copy`` makes, but with patches of its own. It shares the model's pipeline."""
    other = object.__new__(type(model))
    for name, value in vars(model).items():
        if isinstance(value, Patch):
            value = copy.copy(value)
            value._module = other
        vars(other)[name] = value
    return other
