"""A user's own algorithm, network or loss. Settings and files hold its name, `module:Name`, and never its code."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drl.core.errors import UserError
from drl.envs.names import import_user_module, not_permitted, requested_modules

PART_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")
OPTION_TABLES = ("env_options", "eval_env_options")  # these hold keywords for an environment, and not settings
_TOP_LEVEL_KEYS = ("algorithm", "network")
_SECTION_KEY = "loss"

# Those passed as objects in this process, where they may have no name that could be imported.
given_parts: dict[str, Callable[..., Any]] = {}
# Two runs' parts may share a name, as two closures or a class that a notebook defines again do.
_parts_of_runs: dict[Path, dict[str, Callable[..., Any]]] = {}


def remember_parts(run: Path, settings: dict[str, Any]) -> None:
    _parts_of_runs[run.resolve()] = {name: given_parts[name] for name in part_names(settings) if name in given_parts}


@contextmanager
def parts_of(run: Path) -> Iterator[None]:
    """Within this, their names stand for the objects that this process gave to that run, or to its subfolder's."""
    recalled = _parts_of_runs.get(run.resolve()) or _parts_of_runs.get(run.resolve().parent, {})
    latest = {name: given_parts[name] for name in recalled}
    given_parts.update(recalled)
    try:
        yield
    finally:
        given_parts.update(latest)


def adopt_parts(typed: dict[str, Any]) -> dict[str, Any]:
    """The settings that a user gave directly, with names in place of objects. Those parts may then be used."""
    adopted = {key: dict(value) if isinstance(value, dict) else value for key, value in typed.items()}
    for holder, key in _places(adopted):
        if callable(part := holder.get(key)):
            holder[key] = name_of(part)
            given_parts[holder[key]] = part
        elif isinstance(part, str) and PART_NAME.fullmatch(part):
            import_user_module(part.partition(":")[0])
    return adopted


def part_names(settings: dict[str, Any]) -> list[str]:
    names = [holder.get(key) for holder, key in _places(settings)]
    return [name for name in names if isinstance(name, str) and PART_NAME.fullmatch(name)]


def _places(settings: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each key that may hold a part, with the table that it is in."""
    sections = [
        section for name, section in settings.items() if isinstance(section, dict) and name not in OPTION_TABLES
    ]
    return [*((settings, key) for key in _TOP_LEVEL_KEYS), *((section, _SECTION_KEY) for section in sections)]


def named_parts(settings: dict[str, Any]) -> list[str]:
    """Those that come from a module, and were not passed as objects."""
    return [name for name in part_names(settings) if name not in given_parts]


def locate(name: str) -> Callable[..., Any]:
    """Running it is running code, so a file alone can never ask for it."""
    if name in given_parts:
        return given_parts[name]
    module, attribute = home_of(name), name.partition(":")[2]
    if module == "__main__" and module not in requested_modules():
        raise UserError(
            f"{attribute} was defined in the script or notebook that trained this run, and a file cannot import code "
            "by itself. Add --import MODULE (in Python, imports=['MODULE']), for a module that defines it. "
            "A script's module is its file's name without .py, or '__main__' from within itself."
        )
    if module not in requested_modules():
        raise not_permitted(name, module)
    if not callable(part := getattr(sys.modules[module], attribute, None)):
        raise UserError(f"The module {module!r} has no class or function called {attribute!r}.")
    return part


def home_of(name: str) -> str:
    """The module of a part. A script is `__main__` only to itself, and other processes import it by its file's name."""
    module, _, attribute = name.partition(":")
    if module != "__main__":
        return module
    homes = [other for other in requested_modules() if hasattr(sys.modules.get(other), attribute)]
    return module if module in homes or not homes else homes[0]


def name_of(part: Any) -> str:
    name = f"{getattr(part, '__module__', '')}:{getattr(part, '__name__', '')}"
    if not PART_NAME.fullmatch(name):
        raise UserError(
            "An algorithm or a network must be a class, and a loss a function with a name, so that the run can record "
            "which it was. "
            f"This is a {type(part).__name__} without one."
        )
    return name
