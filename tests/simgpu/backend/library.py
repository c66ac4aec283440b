"""Build the C++ half of the simulator once, and load it."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

DEVICE_COUNT = 4  # kDevices in csrc/clocks.h.
SOURCES = Path(__file__).with_name("csrc")

Listener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(_build()))
    loaded.sim_spend.argtypes = [ctypes.c_int, ctypes.c_double]
    loaded.sim_set_default_generator.argtypes = [ctypes.c_int, ctypes.c_void_p]
    loaded.sim_set_copy_times.argtypes = [ctypes.c_double, ctypes.c_double]
    loaded.sim_use_hardware.argtypes = [ctypes.c_void_p]
    loaded.sim_barrier.argtypes = [Listener, ctypes.c_void_p, ctypes.c_void_p]
    loaded.sim_barrier.restype = ctypes.c_double
    return loaded


def _build() -> Path:
    abi = int(torch.compiled_with_cxx11_abi())
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
    # torch's path counts too, since the library is linked to that very copy.
    recipe = repr((flags, torch.__version__, torch.__file__)).encode()
    recipe += b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simgpu"
    target = cache / f"simgpu-{hashlib.sha256(recipe).hexdigest()[:16]}.so"
    if target.exists():
        return target

    from torch.utils import cpp_extension  # Slow to import.

    flags += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    for path in cpp_extension.library_paths():
        flags += [f"-L{path}", f"-Wl,-rpath,{path}"]
    cache.mkdir(parents=True, exist_ok=True)
    # Built aside and then renamed, so that another process never loads half a file.
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        built = Path(scratch, target.name)
        command = [
            "g++",
            *flags,
            str(SOURCES / "backend.cpp"),
            "-lc10",
            "-ltorch_cpu",
            "-o",
            str(built),
        ]
        subprocess.run(command, check=True)
        built.replace(target)
    return target
