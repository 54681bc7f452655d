"""Files that are written whole or not at all: beside their place, and then renamed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Gives a path to write to for each of `paths`. None is replaced until all the new files are on the disk."""
    partials = [path.with_name(path.name + PARTIAL_SUFFIX) for path in paths]
    try:
        yield partials
        for partial in partials:
            with partial.open("rb+") as file:  # a network disk may report only now that it is full
                os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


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
