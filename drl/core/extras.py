"""Optional dependencies: a command that needs some says so before it does any work."""

from importlib.util import find_spec

from drl.core.errors import UserError


def require_extra(extra: str, *packages: str) -> None:
    """`packages` are the top-level modules that the extra brings. None of them is imported."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise UserError(f'This needs {" and ".join(missing)}. In a clone of drl, run: pip install ".[{extra}]"')
