"""What a run needs from an assembled algorithm, whichever it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from drl.core.records import Episode, Progress, State
from drl.run.policy import Policy


class Loop(Protocol):
    steps: int

    @property
    def updates(self) -> int: ...

    @property
    def diverged(self) -> int:
        """After loading: the environments that did not come back to their saved state."""

    @property
    def in_environment(self) -> bool:
        """Whether it is waiting for an environment. That stays true if the environment raises."""

    def __iter__(self) -> Iterator[list[Episode]]: ...

    def abandon_turn(self) -> list[Episode] | None:
        """While `in_environment`: goes back to the last whole step, so that the state can be saved.

        Returns the episodes that the turn had ended, or None if it cannot go back and only the weights are sound.
        """

    def take_metrics(self) -> dict[str, float]: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, progress: Progress | None = None) -> None:
        """A loop that may take long to replay its environments reports the `progress` of that."""

    def close(self) -> None: ...


@dataclass
class Trainer:
    loop: Loop
    policy: Callable[[], Policy]  # with the weights as they are now
    device: torch.device
    torch_threads: int
    checkpoint_bytes: int  # a generous estimate
    followed: Policy | None = None  # by a prediction run
    notes: tuple[str, ...] = ()  # for the user, as the run starts
