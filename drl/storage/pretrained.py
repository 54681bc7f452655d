"""Telling a user where the pretrained agents are. They would make a wheel many times larger, so it leaves them out."""

import shlex
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from drl.core.extras import install_origin

_FOLDER = Path("checkpoints/pretrained")
_ABOVE_PACKAGE = Path(__file__).resolve().parents[2]  # the repository, unless drl is installed from a wheel


def advice_for_missing_policy(file: Path) -> str:
    """What to do about a policy file that does not exist."""
    if file.parent.parts[-2:] != _FOLDER.parts:
        return "Give a run's folder, or a .safetensors file."
    origin = install_origin()
    source = urlsplit(origin.get("url", ""))
    installed_from = [Path(url2pathname(source.path))] if source.scheme == "file" else []
    for folder in (repository / _FOLDER for repository in (_ABOVE_PACKAGE, *installed_from)):
        names = sorted(path.name for path in folder.glob("*.safetensors"))
        if file.name in names:
            return f"That pretrained agent is at {folder / file.name}"
        if names:
            return f"The pretrained agents are in {folder}: {', '.join(names)}."
    absent = "The pretrained agents are in drl's repository, and are not installed with the package."
    if (checkout := origin.get("vcs_info", {})).get("vcs") != "git":
        return f"{absent} Copy the folder {_FOLDER} from a clone of the repository, or give the file's path there."
    return (
        f"{absent} To get them, run:\n"
        f"  git clone {shlex.quote(origin['url'])} drl-source\n"
        f"  git -C drl-source checkout {checkout['commit_id']}\n"  # a later agent may need a later drl
        f"Then use {'drl-source' / _FOLDER / file.name}"
    )
