"""How a message spells an option: as a flag for the `drl` command, and as a keyword for a call from Python."""

from collections.abc import Iterator
from contextlib import contextmanager

_flags = False  # not a context variable, since other threads speak to the same user


@contextmanager
def spelling(*, flags: bool) -> Iterator[None]:
    global _flags
    before, _flags = _flags, flags
    try:
        yield
    finally:
        _flags = before


def spells_flags() -> bool:
    return _flags


def option(name: str, value: object = None) -> str:
    """`--out` or `` `out` ``; with a value, `--device cpu` or `device='cpu'`."""
    if _flags:
        return f"--{name.replace('_', '-')}" + ("" if value is None or value is True else f" {value}")
    return f"`{name}`" if value is None else f"{name}={value!r}"


def assignment(key: str, value: object) -> str:
    return option("set", f"{key}={value}" if _flags else [f"{key}={value}"])
