"""What a run needs from a loop, whichever it is."""

from collections.abc import Iterator
from typing import Any, Protocol

from drl.core.records import Episode, Progress, State
from drl.envs.calls import EnvCall


class Loop(Protocol):
    """Joins an agent to its environments. Iterating takes turns, and yields the episodes that ended in each.

    Between turns, `state_dict` gives all that a resume needs, and `load_state_dict` restores it.

    Attributes:
        steps: Environment steps so far.
        updates: Gradient steps so far, or a classic agent's updates.
    """

    steps: int

    @property
    def updates(self) -> int: ...

    @property
    def not_restored(self) -> int:
        """After loading: the environments that did not come back to their saved state."""

    @property
    def in_environment(self) -> bool:
        """Whether it is waiting for an environment. That stays true if the environment raises."""

    def __iter__(self) -> Iterator[list[Episode]]: ...

    def abandon_turn(self) -> list[Episode] | None:
        """While `in_environment`: goes back to the last whole step, so that the state can be saved.

        Returns the episodes that the turn had ended, or None if it cannot go back and only the weights are sound.
        """

    def take_metrics(self, peek: bool = False) -> dict[str, float]:
        """The agent's means since they were last taken. After a `peek` they go on accumulating."""

    def call_envs(self, call: EnvCall) -> list[Any]:
        """Between turns: each environment's result, or its `Failure`. Loading a later state repeats the call."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        """A loop that may take long to replay its environments reports the `progress` of that."""

    def close(self) -> None: ...
