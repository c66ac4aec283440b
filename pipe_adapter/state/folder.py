"""A checkpoint's folder, in which one atomic rename takes it from one save to the next.

::

    checkpoint.json           the manifest, which names the current generation and has its checksums
    data-5f1c09a2b7d34e68/    a generation; a save writes a new one beside it
        index.json            every entry, with names standing in for its tensors
        tensors.pt            the tensors, as the manifest's kind of storage keeps them
"""

import copy
import json
import os
import re
import shutil
import sys
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

from pipe_adapter.keys.renaming import some
from pipe_adapter.state import checksums
from pipe_adapter.state.entries import EXTRA, PARTIAL
from pipe_adapter.state.storage import STORAGES
from pipe_adapter.state.stored import in_memory
from pipe_adapter.state.values import decode, kinds

if sys.platform != "win32":
    import fcntl

MANIFEST = "checkpoint.json"
FORMAT = "pipe-adapter checkpoint"
VERSIONS = (1, 2)

# A reader of version 1 would misread an index with one of these entries or kinds of value.
_SINCE_VERSION_2 = {EXTRA, PARTIAL, "array", "counter"}
_INDEX = "index.json"
_GENERATION = re.compile(r"data-[0-9a-f]{16}")


@dataclass
class Generation:
    """Where several ranks share the work on the files, each passes its ``rank`` of ``ranks``."""

    folder: Path
    storage: str
    crc32: dict[str, str] = field(default_factory=dict)
    """Each file's checksum. The first release wrote none."""
    version: int = 1

    def sum_tensors(self, rank: int = 0, ranks: int = 1) -> dict[str, str]:
        """Return the checksums of the files that the storage wrote."""
        return {name: checksums.of_file(self.folder / name) for name in self._files()[rank::ranks]}

    def finish(
        self, index: Mapping[str, Any], tensor_sums: Mapping[str, str], unusual: Collection[str]
    ) -> None:
        """Write the index, and raise unless a load could read the generation.

        Args:
            index: The encoded entries.
            tensor_sums: What :meth:`sum_tensors` returned, on all ranks together.
            unusual: The names of the tensors whose values are read back as well.
        """
        if PARTIAL in index and not any(key.startswith("model/") for key in index):
            raise ValueError(
                "trainable_only=True would save no weights, as no parameter needs a gradient.\n"
                "Leave it out, or save before freezing the model."
            )
        self.version = 2 if kinds(dict(index)) & _SINCE_VERSION_2 else 1
        lines = (f"{json.dumps(key)}: {json.dumps(data)}" for key, data in index.items())
        (self.folder / _INDEX).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
        self.crc32 = {_INDEX: checksums.of_json(index), **dict(sorted(tensor_sums.items()))}
        self._read_back(unusual)

    def _read_back(self, unusual: Collection[str]) -> None:
        with _refusing(unusual or ["the tensors"]):
            tensors = STORAGES[self.storage].open(self.folder)
        for name in unusual:
            with _refusing([name]):
                tensor = in_memory(tensors[name])
                if not name.startswith(("model/", EXTRA)):
                    copy.deepcopy(tensor)  # torch 1.13 does this to load an optimizer's state.
        for key, data in self.read_index().items():
            with _refusing([key]):
                decode(data, tensors.__getitem__)

    def check_tensors(self, rank: int = 0, ranks: int = 1) -> None:
        with self._reading():
            files = self._files()
            if lost := self.crc32.keys() - {_INDEX, *files}:
                raise KeyError(min(lost))
            for name in files[rank::ranks]:
                if name in self.crc32:
                    self._compare(name, checksums.of_file(self.folder / name))
            if not self.crc32 and rank == 0:
                STORAGES[self.storage].check(self.folder)

    def read_index(self) -> dict[str, Any]:
        with self._reading():
            index = dict(json.loads((self.folder / _INDEX).read_bytes()))
            self._compare(_INDEX, checksums.of_json(index))
            return index

    def read(self, index: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
        """Return these entries of the index. The model's own tensors stay in their files."""
        with self._reading():
            tensors = STORAGES[self.storage].open(self.folder)
            entries = {key: decode(index[key], tensors.__getitem__) for key in keys}
            others = {key: entries[key] for key in keys if not key.startswith("model/")}
            return entries | in_memory(others)

    def _files(self) -> list[str]:
        found = (p.relative_to(self.folder) for p in self.folder.rglob("*") if p.is_file())
        return sorted({path.as_posix() for path in found} - {_INDEX})

    def _compare(self, name: str, found: str) -> None:
        if self.crc32.get(name, found) != found:
            raise ValueError(f"{name} does not match its checksum")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(
                f"the checkpoint in {self.folder.parent} is damaged: {reason}.\n"
                "If it is a copy, copy the whole folder again."
            ) from error


@contextmanager
def _refusing(names: Collection[str]) -> Iterator[None]:
    """Report a failure to read back these values as a fault of their type."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise TypeError(
            f"cannot save {some(list(names))}, as the checkpoint would not load: {reason}.\n"
            "Use dense tensors and plain values there. The folder's checkpoint is as it was."
        ) from error


@contextmanager
def new_generation(path: Path, storage: str) -> Iterator[Generation]:
    """Yield an empty generation to fill, which becomes the checkpoint if all goes well."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, but a checkpoint is a folder. Use another path.")
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path, writing=True) as nested:
        generation = Generation(path / f"data-{uuid.uuid4().hex[:16]}", storage)
        # A save or load that this one has interrupted may go on, and still needs its generation.
        pattern = generation.folder.name if nested else "*"
        _sweep(path, pattern)  # A killed save may have left data that takes up the room we need.
        try:
            generation.folder.mkdir()
            yield generation
            manifest = {
                "format": FORMAT,
                "version": generation.version,
                "storage": storage,
                "data": generation.folder.name,
                "crc32": generation.crc32,
            }
            # Drafted inside the generation, so that a kill leaves nothing else to sweep.
            draft = generation.folder / MANIFEST
            draft.write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
            for written in (*generation.folder.rglob("*"), generation.folder, path):
                flush(written)
            draft.replace(path / MANIFEST)
            flush(path)  # The switch must be on disk before the old data leaves it.
        finally:
            _sweep(path, pattern)


@contextmanager
def current_generation(path: Path) -> Iterator[Generation]:
    """Yield the generation that the manifest names. No save removes it meanwhile."""
    if path.is_file():
        raise NotADirectoryError(
            f"{path} is a file, but load_checkpoint reads the folder that save_checkpoint wrote.\n"
            "For a file from torch.save, use pipe.load_state_dict(torch.load(path))."
        )
    if not (path / MANIFEST).exists():
        why = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
        raise FileNotFoundError(
            f"no checkpoint was saved in {path}: {why}.\nGive a folder from save_checkpoint or "
            "save_pretrained, or the one that huggingface_hub.snapshot_download(name) returns."
        )
    with _locked(path, writing=False):
        yield _read_manifest(path)


def _read_manifest(path: Path) -> Generation:
    file = path / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{file} is damaged, or another program wrote it. Use another folder.")
    version, storage, data = (manifest.get(key) for key in ("version", "storage", "data"))
    if version not in VERSIONS or str(storage) not in STORAGES:
        raise ValueError(
            f"{path} has format version {version!r} and storage {storage!r}, but this pipe-adapter "
            f"reads up to version {VERSIONS[-1]}, with {' or '.join(map(repr, STORAGES))}.\n"
            "Upgrade pipe-adapter to read it."
        )
    if not _GENERATION.fullmatch(str(data)):
        raise ValueError(f"{file} is damaged: {data!r} is not the name of a data folder.")
    if not isinstance(crc32 := manifest.get("crc32", {}), dict):
        raise ValueError(f"{file} is damaged: {crc32!r} is not a table of checksums.")
    return Generation(path / str(data), str(storage), crc32, int(version))


def _sweep(path: Path, pattern: str) -> None:
    """Remove the generations that match ``pattern``, except the one that the manifest names."""
    # The list comes first, so that it lacks any generation that a signal handler saves from now on.
    entries = list(path.glob(pattern))
    current = _read_manifest(path).folder if (path / MANIFEST).exists() else None
    for entry in entries:
        if _GENERATION.fullmatch(entry.name) and entry != current:
            shutil.rmtree(entry, ignore_errors=True)


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of files, is on disk."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot flush a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@dataclass
class _Lock:
    """A folder's lock, which the nested saves and loads of one thread share."""

    file: IO[bytes] | None = None
    operation: int = 0


# By thread and folder. The values are weak, since an interrupt may skip the removal of one.
_locks: WeakValueDictionary[tuple[int, Path], _Lock] = WeakValueDictionary()


@contextmanager
def _locked(path: Path, *, writing: bool) -> Iterator[bool]:
    """Make saves take turns, as when every DDP replica saves, so none sweeps another's data.

    Yields whether the call is nested in another save or load of this folder on the same thread, as
    that of a signal handler may be. It then shares the outer call's lock, which it cannot wait for.
    """
    key, lock_file = (threading.get_ident(), path.resolve()), path / ".lock"
    nested = key in _locks
    with ExitStack() as stack:
        if not nested:
            stack.callback(_locks.pop, key, None)
        lock = _locks.setdefault(key, _Lock())
        if sys.platform != "win32" and (writing or lock_file.exists()):
            if lock.file is None or lock.file.closed:
                file = stack.enter_context(lock_file.open("ab" if writing else "rb"))
                stack.callback(_flock, file, fcntl.LOCK_UN)  # A forked child may keep it open.
                lock.file, lock.operation = file, fcntl.LOCK_EX if writing else fcntl.LOCK_SH
            _flock(lock.file, lock.operation)  # An outer call may still be waiting for the lock.
        yield nested


def _flock(file: IO[bytes], operation: int) -> None:
    with suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(file, operation)
