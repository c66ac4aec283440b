"""Name the module and the line of code at which a check failed."""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from pipe_adapter.exact.reach import is_library


class Site(NamedTuple):
    code: CodeType | None
    line: int
    module: nn.Module | None
    """The innermost one that was running."""

    def describe(self, names: Mapping[nn.Module, str], otherwise: str) -> str:
        """Such as ``BatchNorm1d 'blocks.1' (batchnorm.py:193)``."""
        who = otherwise if self.code is None else self.code.co_name
        if self.module is not None:
            name = names.get(self.module)
            who = type(self.module).__name__ + (f" {name!r}" if name else "")
        return (
            who if self.code is None else f"{who} ({Path(self.code.co_filename).name}:{self.line})"
        )


NOWHERE = Site(None, 0, None)


class Coupled(Exception):
    """Something cannot be split. ``what`` goes on from the site's name: "mixes rows in mean"."""

    def __init__(self, site: Site, what: str, *, is_certain: bool = True) -> None:
        super().__init__(what)
        self.site, self.what = site, what
        self.is_certain = is_certain
        """False if the cause may lie in this batch alone."""


def model_frame(frame: FrameType | None = None) -> FrameType:
    """The innermost frame that is the model's own: no part of torch but a layer, and not ours."""
    found: Any = frame or sys._getframe(1)
    while found.f_back is not None:
        home = found.f_globals.get("__name__", "")
        is_layer = found.f_code.co_name == "forward" and home.startswith("torch.nn.modules.")
        if is_layer or home.partition(".")[0] not in ("torch", "pipe_adapter", "contextlib"):
            break
        found = found.f_back
    return found


def is_in_library(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__", ""))


def site_of(frame: FrameType) -> Site:
    outer: FrameType | None = frame
    while outer is not None and not outer.f_globals.get("__name__", "").startswith(__package__):
        owner = outer.f_locals.get("self") if "self" in outer.f_code.co_varnames[:1] else None
        if isinstance(owner, nn.Module):
            return Site(frame.f_code, frame.f_lineno, owner)
        outer = outer.f_back
    return Site(frame.f_code, frame.f_lineno, None)


def site_of_error(error: BaseException) -> Site:
    frames = list(_frames_of(error))
    frame = model_frame(frames[-1][0])
    line = next((line for each, line in frames if each is frame), None)
    return NOWHERE if line is None else site_of(frame)._replace(line=line)


def _frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    traceback = error.__traceback__
    while traceback is not None:
        yield traceback.tb_frame, traceback.tb_lineno
        traceback = traceback.tb_next


def site_in(module: nn.Module | None, name: str = "") -> Site:
    """Where a module's hooks or methods mention ``name``, or else the start of its forward."""
    if module is None:
        return NOWHERE
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    methods = [vars(cls) for cls in type(module).__mro__[: type(module).__mro__.index(nn.Module)]]
    others = [value for table in methods for key, value in table.items() if key != "__init__"]
    functions = [*hooks, *vars(module).values(), type(module).forward, *others]
    codes = [inspect.unwrap(f).__code__ for f in functions if isinstance(f, FunctionType)]
    for code in codes if name else ():
        line = code.co_firstlineno
        starts = dict(dis.findlinestarts(code))
        for instruction in dis.get_instructions(code):
            line = starts.get(instruction.offset) or line
            if instruction.argval == name and not instruction.opname.startswith("COPY_FREE"):
                return Site(code, line, module)
    forward = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return Site(forward, forward.co_firstlineno if forward else 0, module)
