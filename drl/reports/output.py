"""The folder that a report or a sweep writes to. A marker file tells it from a folder of anything else."""

from pathlib import Path

from drl.core.errors import UserError
from drl.core.spelling import option


def marker_of(folder: Path, kind: str) -> Path:
    """Refuses a folder that holds something other than this kind of output. It writes nothing."""
    marker = folder / f".drl-{kind}"
    if folder.exists() and not marker.is_file() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not a drl {kind}. Choose another folder with {option('out')}.")
    return marker


def claim(marker: Path) -> None:
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        raise UserError(f"Cannot write to {marker.parent}: {error.strerror}. Use another {option('out')}.") from error
