"""Finding and reading recipes, and what they extend."""

import difflib
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from drl.core.errors import UserError
from drl.run.versions import FORMAT, require_known_format

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the recipes inside the package. A checkout has them beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_MAX_FILE_BYTES = 16 * 2**20  # a run's settings include its maze


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UserError(f"{path} is over 16 MB, which is too large for a file of settings.")
        text = path.read_text(encoding="utf-8-sig")
        settings = tomllib.loads(text)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f'{path} is not valid TOML: {error}. Names and counts such as "1M" need straight quotes.'
        ) from error
    require_known_format(settings.get("format", FORMAT), path)
    return settings


def descriptions() -> dict[str, str]:
    names = sorted({path.name.partition(".")[0] for path in RECIPES.glob("*.toml")})
    return {name: read_toml(_find(name, None, Path()))["description"] for name in names}


def read_recipe(recipe: str, families: Sequence[str] | None) -> list[dict[str, Any]]:
    """The recipe's file for the first of those families that it has one for, preceded by all that it extends."""
    paths = [_find(recipe, families, Path())]
    files = [read_toml(paths[0])]
    files[0].setdefault("recipe", paths[0].name.partition(".")[0])
    # A user's file needs to say only what differs from the recipe that is named after its algorithm.
    while parent := files[-1].get("extends", paths[-1].parent != RECIPES and files[-1].get("algorithm", "dqn")):
        path = _find(str(parent), families, paths[-1].parent)
        if path in paths:
            raise UserError(f"{path} extends itself, through {paths[-1]}.")
        paths.append(path)
        files.append(read_toml(path))
    return files[::-1]


def _find(recipe: str, families: Sequence[str] | None, beside: Path) -> Path:
    """A path, or a name: `NAME.FAMILY.toml` if there is one, else `NAME.toml`. With no families, any will do."""
    name = recipe.lower()
    variants = sorted(path for path in RECIPES.glob("*.toml") if path.name.partition(".")[0] == name)
    if not variants:
        path = beside / os.path.expanduser(recipe)  # noqa: PTH111 (Path's raises on an unknown user)
        if name.endswith(".toml") or path.is_file():
            return Path(os.path.normpath(path.absolute()))
        names = list(descriptions())
        nearest = difflib.get_close_matches(name, names, 1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"Give a .toml file, or one of: {', '.join(names)}."
        raise UserError(f"There is no recipe called {recipe!r}. {advice}")
    for path in (*(RECIPES / f"{name}.{family}.toml" for family in families or ()), RECIPES / f"{name}.toml"):
        if path in variants:
            return path
    if families is None:
        return variants[0]
    suited = " and ".join(path.name.split(".")[1] for path in variants)
    raise UserError(f"The recipe {name} is for {suited} environments only. Try dqn.")
