"""Notice damage to a file before anything is loaded from it."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

_CHUNK = 1 << 20


def of_file(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"


def of_json(data: Any) -> str:
    """It does not depend on the file's encoding or line ends, which copying may change."""
    return f"{zlib.crc32(json.dumps(data).encode()):08x}"


def check_archive(path: Path) -> None:
    """Test the checksums that ``torch.save`` puts in its archive, which ``torch.load`` ignores."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # It is 0 if torch was told to compute none.
                    with archive.open(entry) as file:
                        while file.read(_CHUNK):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Copy or save it again.") from error
