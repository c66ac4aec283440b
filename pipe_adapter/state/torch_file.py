"""Read and write ``torch.save`` files, with errors that say what is wrong in one line."""

import pickle
import pickletools
import re
import warnings
import zipfile
from collections import deque
from pathlib import Path
from typing import Any, BinaryIO

import torch

from pipe_adapter._utils.torch_compat import load_file

_ZIP = b"PK\x03\x04"
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


class NeedsTrustError(ValueError):
    """The file holds objects that only a full unpickling, which can run code, would rebuild."""


def read_torch(path: Path, *, trust: bool = False) -> Any:
    """Load the file onto the CPU, mapping its tensors where torch can."""
    mappable = _check_kind(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about arguments that only we can change.
            return load_file(path, weights_only=not trust, mmap=mappable)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{path} holds an object whose class cannot be imported here ({error}). "
            "Install the code that defines it, or put it on PYTHONPATH."
        ) from error
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust and (why := _refusal(error)):
            raise NeedsTrustError(f"{path} {why}, and unpickling it could run code.") from error
        reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise ValueError(
            f"cannot read {path}, which may be damaged or cut short: {reason}."
        ) from error


def write_torch(path: Path, value: Any) -> None:
    with path.open("wb") as file:
        sink: Any = _Sink(file)
        torch.save(value, sink)
        if sink.error is not None:
            raise sink.error


class _Sink:
    """Holds back the first failed write, and discards the rest.

    torch's archive writer reports one as an "unexpected pos", and in torch 1.13 it may later abort
    the whole process from its destructor.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        try:
            if self.error is None:
                self._file.write(data)
        except BaseException as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        """Closing the file does that."""


def _check_kind(path: Path) -> bool:
    """Refuse what ``torch.save`` did not write. Return whether the file can be mapped."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(_ZIP):
        try:
            with zipfile.ZipFile(path) as archive:
                names = {name.partition("/")[2] for name in archive.namelist()}
                kinds = {entry.compress_type for entry in archive.infolist()}
        except zipfile.BadZipFile:
            raise _cut_short(path) from None
        if "constants.pkl" in names:
            raise ValueError(f"{path} is a TorchScript program. Save its state_dict() instead.")
        if "data.pkl" not in names:
            raise ValueError(f"{path} is a zip archive, but not from torch.save. Unpack it first.")
        return kinds == {zipfile.ZIP_STORED}  # torch would map compressed bytes as they are.
    if _LEGACY_MAGIC in head:  # The format from before torch 1.6.
        _check_pickles(path)
        return False
    if not head:
        raise ValueError(f"{path} is empty. Copy or save it again.")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if head.startswith(b"\x1f\x8b"):
        raise ValueError(f"{path} is compressed with gzip. Unpack it first.")
    raise ValueError(f"{path} is not a checkpoint: neither torch.save nor safetensors wrote it.")


def _check_pickles(path: Path) -> None:
    # Five pickles come before the tensors. Half a class's name would pass for a forbidden class.
    with path.open("rb") as file:
        try:
            for _ in range(5):
                deque(pickletools.genops(file), maxlen=0)
        except ValueError:
            raise _cut_short(path) from None


def _cut_short(path: Path) -> ValueError:
    return ValueError(f"{path} is cut short or damaged. Copy or save it again.")


def _refusal(error: Exception) -> str | None:
    text = str(error)
    if found := re.search(r"(?:GLOBAL|Unsupported class) ([\w.]+)", text):
        return f"holds more than tensors and plain values ({found[1]})"
    if re.search("Unsupported operand|Can only|Trying to", text):
        return "is pickled in a way that torch's safe loader does not read"
    return None
