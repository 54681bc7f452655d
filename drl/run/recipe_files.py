"""Finding and reading recipes, and what they extend."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from drl.core.errors import UserError
from drl.core.spelling import option, spells_flags
from drl.run.settings import Settings, validate
from drl.run.versions import FORMAT, require_known_format

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the recipes inside the package. A checkout has them beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_MAX_FILE_BYTES = 16 * 2**20  # a run's settings include its maze
# A file that is named after one of these would be taken for it, though no recipe may have that name.
_WELL_KNOWN = ("sac", "td3", "ddpg", "trpo", "drq", "ddqn", "double-dqn", "dueling-dqn")


class Recipe(NamedTuple):
    """The files of a recipe, each after the one that it extends. The built-in ones come first."""

    name: str
    base: str | None  # the built-in recipe that it is, or starts from
    built_in: list[Settings]
    own: list[Settings]
    handwritten: list[Settings]  # those of its own that neither drl nor a run wrote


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
    names = sorted({path.name.partition(".")[0] for path in RECIPES.glob("*.toml")})
    return {name: read_toml(_find(name, None, Path()))["description"] for name in names}


def read_recipe(recipe: str, families: Sequence[str] | None, released: bool = False) -> Recipe:
    """The recipe's file for the first of those families that it has one for, and all that it extends.

    With `released`, the built-in files are those of `earlier_releases`.
    """
    paths: list[Path] = []
    files: list[Settings] = []
    wanted: Any = recipe
    while wanted:
        path = _find(str(wanted), families, paths[-1].parent if paths else Path(), released)
        if path in paths:
            raise UserError(f"{path} extends itself, through {paths[-1]}.")
        old = earlier_releases().files.get(path.name) if released and path.parent == RECIPES else None
        paths.append(path)
        files.append(dict(old) if old else _read_recipe_file(path))
        wanted = _parent(paths, files)

    by_name = bool(_variants(recipe, released))
    name = paths[0].name.partition(".")[0] if paths[0].parent == RECIPES else paths[0].name.removesuffix(".toml")
    own = 0 if by_name else max(1, sum(path.parent != RECIPES for path in paths))
    return Recipe(
        name=str(files[0].setdefault("recipe", name)),
        base=paths[own].name.partition(".")[0] if own < len(paths) else None,
        built_in=files[own:][::-1],
        own=files[:own][::-1],
        handwritten=[
            file for path, file in zip(paths, files, strict=True) if path.parent != RECIPES and "sized_for" not in file
        ],
    )


def _read_recipe_file(path: Path) -> Settings:
    if path.is_dir() or path.suffix == ".safetensors":
        kind = "a folder" if path.is_dir() else "a saved policy or state"
        score, resume = ("drl eval", "drl resume") if spells_flags() else ("drl.evaluate", "drl.resume")
        raise UserError(
            f"{path} is {kind}, not a recipe. {score} scores a policy, {resume} continues a run, "
            f"and its config.toml, as the recipe with another {option('out')}, repeats it."
        )
    return read_toml(path)


def _parent(paths: list[Path], files: list[Settings]) -> Any:
    """Of the last file. A user's needs to say only what differs from the recipe that is named after its algorithm."""
    path, file = paths[-1], files[-1]
    if "extends" in file or path.parent == RECIPES:
        return file.get("extends")
    if "format" in file:
        with suppress(UserError):
            validate({key: value for key, value in file.items() if key != "out"})
            return None  # a run's own settings are whole, and take nothing from a recipe that has changed since
    misleading = [(named, name) for named in paths if (name := _named_after(named))]
    if misleading and not any("algorithm" in each for each in files):
        named, namesake = misleading[0]
        line = f'extends = "{namesake}"' if _variants(namesake) else 'extends = "NAME", with a name from drl list'
        raise UserError(
            f"{named} is named after {namesake}, but does not say what it runs, and so would train plain dqn. "
            f'Add {line} at the top of {path.name}, or extends = "dqn" if that is what you mean.'
        )
    return file.get("algorithm", "dqn")


def _named_after(path: Path) -> str | None:
    """A recipe other than dqn that the file's name mentions."""
    stem = path.name.lower().removesuffix(".toml")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=^my)", "-", path.stem).lower()
    for name in sorted({*descriptions(), *_WELL_KNOWN} - {"dqn"}, key=lambda name: (-len(name), name)):
        spelling = name.replace("-", "[-_ .]?")
        # Within a longer name, as in dqn-pong.toml, pong is only the game.
        if stem == name if name == "pong" else re.search(f"(?<![a-z]){spelling}(?![a-z])", f"{stem}/{words}"):
            return name
    return None


def _variants(recipe: str, released: bool = False) -> list[Path]:
    names = earlier_releases().files if released else (path.name for path in RECIPES.glob("*.toml"))
    return sorted(RECIPES / name for name in names if name.partition(".")[0] == recipe.lower())


def _find(recipe: str, families: Sequence[str] | None, beside: Path, released: bool = False) -> Path:
    """A path, or a name: `NAME.FAMILY.toml` if there is one, else `NAME.toml`. With no families, any will do."""
    name, variants = recipe.lower(), _variants(recipe, released)
    if not variants:
        path = beside / os.path.expanduser(recipe)  # noqa: PTH111 (Path's raises on an unknown user)
        if name.endswith((".toml", ".safetensors")) or path.is_file() or (path / "config.toml").is_file():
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
