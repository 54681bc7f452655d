"""Files that are written whole or not at all: beside their place, and then renamed."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"

_WINDOWS_IN_USE = (5, 32)  # ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Gives a path to write to for each of `paths`. None is replaced until all the new files are on the disk."""
    paths = tuple(path.resolve() for path in paths)  # a link stays, and its file is replaced
    partials = [path.with_name(path.name + PARTIAL_SUFFIX) for path in paths]
    try:
        yield partials
        for partial in partials:
            with partial.open("rb+") as file:  # a network disk may report only now that it is full
                os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            _rename(partial, path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


def _rename(partial: Path, path: Path) -> None:
    """Windows refuses while either file is open, as it may be for a moment in `drl eval` or a virus scanner."""
    for seconds in _RETRY_SECONDS:
        try:
            partial.replace(path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _WINDOWS_IN_USE:
                raise
            time.sleep(seconds)
    partial.replace(path)


def write_together(files: Mapping[Path, bytes]) -> None:
    """They take their places in this order."""
    with replacing(*files) as partials:
        for partial, contents in zip(partials, files.values(), strict=True):
            partial.write_bytes(contents)


def write_atomically(path: Path, contents: bytes) -> None:
    write_together({path: contents})


def sync_folder(folder: Path) -> None:
    """Makes renames within it survive a power cut. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
