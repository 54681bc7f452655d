"""Optional dependencies: a command that needs some says so before it does any work."""

import json
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from drl.core.errors import UserError


def require_extra(extra: str, *packages: str) -> None:
    """`packages` are the top-level modules that the extra brings. None of them is imported."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise UserError(f"This needs {' and '.join(missing)}. {_how_to_install(extra)}")


def install_origin() -> dict[str, Any]:
    """The installer's record of the folder, archive or git URL that drl came from (PEP 610). It may be empty."""
    try:
        return json.loads(metadata.distribution("drl").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, json.JSONDecodeError):
        return {}


def _how_to_install(extra: str) -> str:
    """The command always names drl's source, since `drl` on PyPI is another project."""
    origin = install_origin()
    if checkout := origin.get("vcs_info"):
        return f'Run: pip install "drl[{extra}] @ {checkout["vcs"]}+{origin["url"]}@{checkout["commit_id"]}"'
    if "archive_info" in origin:
        return f'Run: pip install "drl[{extra}] @ {origin["url"]}"'
    return f'In a clone of drl, run: pip install ".[{extra}]"'
