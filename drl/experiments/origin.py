"""A run's `request.json`: what was asked for, as distinct from the settings that the request came to."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from drl.core.errors import UserError
from drl.storage.files import write_atomically


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True)

    recipe: str | None  # the built-in one that gave the rest of the settings
    given: list[str]  # the keys that came from the user. config.toml has their values.
    budgets: list[int]  # each `steps` that `train` has been asked for
    checksums: dict[str, int] = {}  # of the user's code and data
    probe: list[list[float]] = []  # how the user's environment answered a few random actions
    edited: bool = False  # it was resumed after an edit, so no one command describes it
    keeps_state: bool = False  # training has changed a global or a file that the user's code reads

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Formats 1 and 2 have none."""
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError as error:
            raise UserError(f"{path} is damaged. Copy it again from its source, or delete it.") from error

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json().encode() + b"\n")

    def has_code_of(self, other: Self) -> bool:
        """Whether the two runs had the same code and data, as far as both recorded them."""
        alike = all(other.checksums.get(name, checksum) == checksum for name, checksum in self.checksums.items())
        return alike and not (self.edited or other.edited)

    def may_have_drifted(self, edited: list[str]) -> bool:
        """Whether an environment that answers differently may have changed by itself, as a curriculum does."""
        return all(self.keeps_state and name.startswith(("env.", "wrapper ")) for name in edited)

    def without(self, names: set[str]) -> Self:
        """`names` are what training has changed."""
        kept = {name: checksum for name, checksum in self.checksums.items() if name not in names}
        return self.model_copy(update={"checksums": kept, "keeps_state": self.keeps_state or bool(names)})
