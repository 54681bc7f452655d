"""Finding and reading the files of recipes."""

import difflib
import json
import os
import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from drl.config.overrides import Settings
from drl.config.versions import FORMAT, require_known_format
from drl.core.errors import UserError

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the recipes inside the package. A checkout has them beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_DEFAULT = "default"  # the file for an environment that has none of its own
_MAX_FILE_BYTES = 16 * 2**20  # a run's settings include its maze


class Releases(NamedTuple):
    """What drl had while it wrote formats 1 and 2. Their runs did not record which settings came from the user."""

    settings: list[str]
    files: dict[str, Settings]

    @property
    def recipes(self) -> set[str]:
        return {name.partition(".")[0] for name in self.files}


@cache
def earlier_releases() -> Releases:
    return Releases(**json.loads(Path(__file__).with_name("recipes_0_2_0.json").read_bytes()))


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
    names = sorted({path.parent.name for path in RECIPES.glob("*/*.toml")})
    return {name: read_toml(find_recipe(name, None, Path())).get("description", "") for name in names}


def is_built_in(path: Path) -> bool:
    return path.parent.parent == RECIPES


def released_file(path: Path) -> Settings | None:
    """What a built-in file held in formats 1 and 2, if it existed."""
    name = f"{path.parent.name}.{path.stem}.toml".replace(f".{_DEFAULT}.", ".")
    return earlier_releases().files.get(name) if is_built_in(path) else None


def _in_its_folder(released_name: str) -> Path:
    """`dqn.atari.toml` is now `dqn/atari.toml`."""
    name, _, family = released_name.removesuffix(".toml").partition(".")
    return RECIPES / name / f"{family or _DEFAULT}.toml"


def variants_of(recipe: str, released: bool = False) -> list[Path]:
    """A built-in recipe's files. Anything else has none."""
    paths = map(_in_its_folder, earlier_releases().files) if released else RECIPES.glob("*/*.toml")
    return sorted(path for path in paths if path.parent.name == recipe.lower())


def find_recipe(recipe: str, families: Sequence[str] | None, beside: Path, released: bool = False) -> Path:
    """A path, or a name: `NAME/FAMILY.toml` if it exists, else `NAME/default.toml`. With no families, any will do."""
    name, variants = recipe.lower(), variants_of(recipe, released)
    if not variants:
        # Path's expanduser raises on an unknown user.
        path = Path(os.path.normpath((beside / os.path.expanduser(recipe)).absolute()))  # noqa: PTH111
        if not path.exists() and path.parent.resolve() == RECIPES and path.name in earlier_releases().files:
            moved = _in_its_folder(path.name)
            return find_recipe(moved.parent.name, [moved.stem], beside, released)
        if not path.exists() and is_built_in(RECIPES / recipe) and (RECIPES / recipe).is_file():
            return RECIPES / recipe  # such as dqn/atari.toml, so that a copy of a file that extends it works anywhere
        if name.endswith((".toml", ".safetensors")) or path.is_file() or (path / "config.toml").is_file():
            return path
        names = list(descriptions())
        nearest = sorted(difflib.get_close_matches(name, names, 2))
        advice = (
            f"Did you mean {' or '.join(nearest)}?" if nearest else f"Give a .toml file, or one of: {', '.join(names)}."
        )
        raise UserError(f"There is no recipe called {recipe!r}. {advice}")
    for family in (*(families or ()), _DEFAULT):
        if (path := RECIPES / name / f"{family}.toml") in variants:
            return path
    if families is None:
        return variants[0]
    suited = " and ".join(path.stem for path in variants)
    raise UserError(f"The recipe {name} is for {suited} environments only. Try dqn.")
