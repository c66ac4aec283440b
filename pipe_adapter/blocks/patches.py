"""What takes the place of a method on an instance of the user's.

A hook would miss a direct ``block.forward(x)``, and a closure would not survive pickling.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from pipe_adapter._utils import torch_compat

if TYPE_CHECKING:
    from pipe_adapter.blocks.pipeline import BlockPipeline


class Patch:
    """Calls ``getattr(pipeline, handler)(*extra, original, args, kwargs)``."""

    def __init__(
        self, pipeline: "BlockPipeline", module: nn.Module, name: str, handler: str, *extra: Any
    ) -> None:
        self._pipeline: BlockPipeline | None = pipeline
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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._pipeline is None:
            return self.__wrapped__(*args, **kwargs)
        handler = torch_compat.never_compiled(getattr(self._pipeline, self._handler))
        return handler(*self._extra, self.__wrapped__, args, kwargs)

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
