"""A recipe with all that it extends."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from drl.algorithms.registry import algorithm_of, validate
from drl.config.overrides import Settings, from_assignments, merge
from drl.config.plugins import PART_NAME, adopt_parts
from drl.config.recipes import RECIPES, descriptions, find_recipe, is_built_in, read_toml, released_file, variants_of
from drl.config.types import Section
from drl.core.errors import UserError
from drl.core.spelling import option, spells_flags

# A file that is named after one of these would be taken for it, though no recipe may have that name.
_WELL_KNOWN = ("ddpg", "trpo", "ddqn", "double-dqn", "dueling-dqn")
# For a user's algorithm that starts from no recipe.
_BARE_DEFAULTS = {"steps": "100k", "num_envs": 1, "eval": {"every_steps": "20k"}, "checkpoint": {"every_steps": "100k"}}


class Recipe(NamedTuple):
    """The files of a recipe, each after the one that it extends. The built-in ones come first."""

    name: str
    base: str | None  # the built-in recipe that it is or starts from, or a released file's name such as dqn.image.toml
    built_in: list[Settings]
    own: list[Settings]
    handwritten: list[Settings]  # those of its own that neither drl nor a run wrote


def read_recipe(recipe: str | None, families: Sequence[str] | None, released: bool = False) -> Recipe:
    """The recipe's file for the first of those families that it has one for, and all that it extends.

    With `released`, the built-in files are those of `earlier_releases`.
    """
    if recipe is None:
        return Recipe("", None, [], [], [])
    paths: list[Path] = []
    files: list[Settings] = []
    wanted: Any = recipe
    beside = Path()
    while wanted:
        path = find_recipe(str(wanted), families, beside, released)
        if path in paths:
            raise UserError(f"{path} extends itself, through {paths[-1]}.")
        old = released_file(path) if released else None
        beside = RECIPES if old else path.parent  # the released files shared one folder
        paths.append(path)
        files.append(dict(old) if old else _read_recipe_file(path))
        wanted = _parent(paths, files)

    name = paths[0].parent.name if is_built_in(paths[0]) else paths[0].name.removesuffix(".toml")
    own = sum(not is_built_in(path) for path in paths)
    if not own and Path(recipe).name == paths[0].name:
        own = 1  # a built-in file that is given by its path is the user's, so an edit to it describes another run
    beneath = paths[own].parent.name if own < len(paths) else None
    return Recipe(
        name=str(files[0].setdefault("recipe", name)),
        base=beneath if own else Path(recipe).name.lower(),
        built_in=files[own:][::-1],
        own=files[:own][::-1],
        handwritten=[
            file for path, file in zip(paths, files, strict=True) if not is_built_in(path) and "sized_for" not in file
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
    if "extends" in file or is_built_in(path):
        return file.get("extends")
    if "format" in file:
        with suppress(UserError):
            validate({key: value for key, value in file.items() if key != "out"})
            return None  # a run's own settings are whole, and take nothing from a recipe that has changed since
    misleading = [(named, name) for named in paths if (name := _named_after(named))]
    if misleading and not any("algorithm" in each for each in files):
        named, namesake = misleading[0]
        line = f'extends = "{namesake}"' if variants_of(namesake) else 'extends = "NAME", with a name from drl list'
        raise UserError(
            f"{named} is named after {namesake}, but does not say what it runs, and so would train plain dqn. "
            f'Add {line} at the top of {path.name}, or extends = "dqn" if that is what you mean.'
        )
    name = file.get("algorithm", "dqn")
    return algorithm_of(file).base_recipe if PART_NAME.fullmatch(str(name)) else name


def with_defaults(recipe: Recipe, algorithm: Any) -> Recipe:
    """If `algorithm` names a user's, its defaults go between the built-in files and the user's. It names the run."""
    if not (isinstance(algorithm, str) and PART_NAME.fullmatch(algorithm)):
        return recipe
    found = algorithm_of({"algorithm": algorithm})
    defaults = adopt_parts(merge(_declared(found), *from_assignments(found.defaults)))
    built_in = [*(recipe.built_in or [_BARE_DEFAULTS]), defaults]
    if recipe.own:
        return recipe._replace(built_in=built_in)
    name = algorithm.partition(":")[2].lower()
    return recipe._replace(name=name, built_in=[*built_in, {"recipe": name, "description": ""}])


def _declared(section: type[Section]) -> Settings:
    """The defaults in a user's class. A recipe would otherwise hide one such as `num_envs: int = 4`."""
    users = [base for base in section.__mro__ if not base.__module__.startswith("drl.")]
    defaults: Settings = {}
    for name, field in section.model_fields.items():
        if not any(name in inspect.get_annotations(base) for base in users):
            continue
        default = field.get_default(call_default_factory=True, validated_data={})
        if not field.is_required() and default is not None:
            defaults[name] = default.model_dump() if isinstance(default, Section) else default
        elif isinstance(kind := field.annotation, type) and issubclass(kind, Section):
            defaults[name] = _declared(kind)
    return defaults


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
