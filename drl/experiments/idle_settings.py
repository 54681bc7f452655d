"""Settings that are valid, but have no effect beside the others. A recipe may hold them, and a user may not."""

from collections.abc import Collection, Mapping
from functools import reduce

from drl.algorithms import Algorithm
from drl.core.errors import UserError
from drl.envs import Spaces


class IdleSettings(UserError):
    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return " ".join(f"{key} has no effect {reason}. Leave it out." for key, reason in self.reasons.items())


def idle_settings(config: Algorithm, spaces: Spaces, given: Collection[str]) -> dict[str, str]:
    """Those of the `given` keys that have no effect, with the reasons. One that is given its default may stay."""
    given = {".".join(key.split(".")[:2]) for key in given}
    idle = {key: reason for is_idle, keys, reason in config.idle_rules(spaces) if is_idle for key in keys.split()}
    return {key: reason for key, reason in idle.items() if key in given and not _has_default(config, key)}


def _has_default(config: Algorithm, key: str) -> bool:
    *path, name = key.split(".")
    section = reduce(getattr, path, config)
    return getattr(section, name) == type(section).model_fields[name].default
