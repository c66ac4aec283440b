"""Turn the old import paths on and off. Nothing here imports torch."""

import sys
import warnings
from contextlib import ExitStack
from importlib import import_module, reload
from types import ModuleType

from pipe_adapter.compat.imports import Patch, add_finder, after_import, replace
from pipe_adapter.compat.names import NAMES, ROOTS, is_replaced
from pipe_adapter.compat.shims import Shim, ShimFinder, stand_in

_undo: ExitStack | None = None


def install() -> None:
    """Serve the import paths of fairscale's, torchgpipe's and torch's old Pipes in this process.

    They are served whether or not those libraries are installed, and in place of them if they
    are. Call it before the old imports. A second call does nothing.
    """
    global _undo
    if _undo is not None:
        return
    if early := [root for root in ROOTS if sys.modules.get(root) is not None]:
        warnings.warn(
            f"{' and '.join(early)} had been imported before pipe_adapter.install(), so names "
            "already taken from there are still the old library's.\n"
            "Call install() first, or start the program with `pipe-adapter run`.",
            stacklevel=2,
        )
    _undo = ExitStack()
    try:
        _undo.callback(_give_fairscale_its_pipe)
        _hide_real_modules(_undo)
        add_finder(ShimFinder(), _undo)
        after_import(PATCHES, _undo)
    except BaseException:
        uninstall()
        raise


def uninstall() -> None:
    """Undo :func:`install`. Names and pipes that came from the shims go on working."""
    global _undo
    undo, _undo = _undo, None
    if undo is not None:
        undo.close()


def _hide_real_modules(undo: ExitStack) -> None:
    real = {name: sys.modules.pop(name) for name in list(sys.modules) if is_replaced(name)}
    undo.callback(sys.modules.update, real)
    undo.callback(_forget_shims)


def _forget_shims() -> None:
    for name, module in list(sys.modules.items()):
        if isinstance(module, Shim):
            del sys.modules[name]


def _give_fairscale_its_pipe() -> None:
    """A real ``fairscale.nn`` that loaded with the shims on took its ``Pipe`` from them."""
    module = sys.modules.get("fairscale.nn")
    if module is not None and isinstance(vars(module).get("pipe"), Shim):
        del vars(module)["pipe"]
        reload(module)


def _attach_shims(parent: ModuleType, undo: ExitStack) -> None:
    """Make a real package's attributes lead to the shims, as in ``fairscale.nn.Pipe``."""
    if isinstance(parent, Shim):
        return
    for root in ROOTS:
        package, _, name = root.rpartition(".")
        if package == parent.__name__:
            # Importing sets the attribute too, so the original is put aside first.
            replace(parent, name, None, undo)
            setattr(parent, name, import_module(root))
    for name in NAMES.get(parent.__name__, ()):
        replace(parent, name, stand_in(parent.__name__, name), undo)


def _fix_fairseq(fairseq: ModuleType, undo: ExitStack) -> None:
    # By name, since that part is built on this one.
    import_module("pipe_adapter.fairseq").patch(fairseq, undo)


#: What is changed in real modules while the shims are on, as each of them is imported.
PATCHES: dict[str, Patch] = {
    "fairscale.nn": _attach_shims,
    "fairseq": _fix_fairseq,
    "torch.distributed": _attach_shims,
}
