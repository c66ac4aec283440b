"""The versions and the hardware that a figure was taken on."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from pipe_adapter import __version__
from pipe_adapter._utils import accelerator

_VARIABLES = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "MKL_NUM_THREADS", "KMP_BLOCKTIME")


def describe_environment() -> dict[str, str]:
    found = {"pipe-adapter": __version__, "torch": str(torch.__version__)}
    for library in ("fairscale", "torchgpipe", "transformers", "accelerate"):
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    devices = (torch.device(accelerator.kind(), index) for index in range(accelerator.count()))
    gpus = [accelerator.name(device) for device in devices if accelerator.has_streams(device)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    found |= {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _system_fact("cpuinfo", "model name") or platform.processor() or "unknown",
        "cores": str(cores),
        "memory": _system_fact("meminfo", "MemTotal") or "unknown",
        "gpus": ", ".join(gpus) or "none",
    }
    return found | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _system_fact(file: str, name: str) -> str | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}\s*:\s*(.+)", Path("/proc", file).read_text(), re.M):
            return found[1]
    return None
