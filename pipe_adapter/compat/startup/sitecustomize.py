"""Turn the shims on as Python starts. ``pipe-adapter run`` puts this folder on PYTHONPATH.

Any Python that the command starts runs this file, also one from another environment.
"""

import os
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)


def _install() -> None:
    # By location, since this Python may not have the package, or may have another release of it.
    if "pipe_adapter" not in sys.modules:
        package = os.path.dirname(os.path.dirname(_HERE))
        spec = spec_from_file_location("pipe_adapter", os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    sys.modules["pipe_adapter"].install()
    after_import = import_module("pipe_adapter.compat.imports").after_import
    if os.environ.get("PIPE_ADAPTER_CPU") == "1" and os.environ.get("PIPE_ADAPTER_CPU_DEVICES"):
        after_import({"torch": _start_dry_run}, ExitStack())
    if os.environ.get("PIPE_ADAPTER_VERIFY") == "1":
        after_import(import_module("pipe_adapter.verification.first_call").PATCHES, ExitStack())


def _start_dry_run(*_: object) -> None:
    import_module("pipe_adapter.compat.dry_run").start()


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    if find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        import_module(__name__)


if __name__ == "sitecustomize":
    if sys.version_info >= _OLDEST_PYTHON:
        _install()
    _run_hidden_sitecustomize()
