"""The version of the files in a run folder. docs/checkpoints.md describes each one."""

from pathlib import Path
from typing import Any, Final

from drl.core.errors import UserError

FORMAT: Final = 3


def require_known_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(f"{path} has format {version}, and this drl reads up to {FORMAT}. Upgrade drl to open it.")
