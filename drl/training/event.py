"""What a run tells its callbacks at each logging point, and what they may ask of it."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from drl.core.errors import UserError
from drl.core.records import Episode
from drl.policies.policy import Policy

_RESERVED_TAGS = ("episode/return", "episode/length", "settings")  # reports read these


class Controls(NamedTuple):
    """The run's side of an event."""

    live_policy: Callable[[], Policy]
    log: Callable[[str, float], None]
    call_envs: Callable[[str, tuple[Any, ...], dict[str, Any]], list[Any]]
    stop: Callable[[], None]


class Event:
    """What a callback gets: a run at one of its logging points, every `log.every_steps` steps and at its end.

    Attributes:
        steps: The environment steps so far.
        metrics: A dict of each TensorBoard tag that has had a value since the last event. `train/`, `episode/` and
            `info/` tags are means over that span, and `eval/` tags are those of its latest evaluation.
        episodes: An `Episode` for each training episode that ended in that span, in order.
    """

    def __init__(self, steps: int, metrics: dict[str, float], episodes: list[Episode], controls: Controls) -> None:
        self.steps, self.metrics, self.episodes = steps, metrics, episodes
        self._controls: Controls | None = controls
        self._policy_tree: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"Event(steps={self.steps:,}, {len(self.metrics)} metrics, {len(self.episodes)} episodes)"

    @cached_property
    def policy(self) -> Policy:
        """A copy of the policy at this step, on the CPU. It is made when it is first read, and then never changes."""
        tree, self._policy_tree = self._policy_tree, None
        return Policy.from_tree(tree or self._live("policy").live_policy().to_tree())

    def log(self, tag: str, value: Any) -> None:
        """Adds a point to the curve `tag`, in TensorBoard, `run.history` and `metrics`. `value` is one number."""
        controls = self._live("log")
        if not isinstance(tag, str) or not tag or not tag.isprintable() or tag in _RESERVED_TAGS:
            raise UserError(f"event.log takes a tag of your own, such as 'mine/novelty', and not {tag!r:.100}.")
        try:
            number = 1.0 * (value.item() if hasattr(value, "item") else value)
            self.metrics[tag] = float(number)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise UserError(f"event.log takes one number, and {tag} was given {value!r:.100}.") from None
        controls.log(tag, self.metrics[tag])

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every training environment, or of a wrapper round it. Returns a list of the results.

        Args:
            method: The method's name. The name of any other attribute gives that attribute's values.
            args, kwargs: Its arguments. A resumed run repeats the call by itself, so they must be plain data: numbers,
                text, NumPy arrays, and lists, tuples, sets and dicts of those.
        """
        return self._live("call_envs").call_envs(method, args, kwargs)

    def stop(self) -> None:
        """Ends the run at this step. Once the callbacks have returned, it evaluates and saves."""
        self._live("stop").stop()

    def _live(self, name: str) -> Controls:
        if self._controls is None:
            raise UserError(f"The run has moved on from step {self.steps:,}. Use event.{name} inside the callback.")
        return self._controls

    def expire(self, spare_bytes: int) -> int:
        """For an event that a callback has kept. Copies the weights if they fit, and returns the bytes they took."""
        controls, self._controls = self._controls, None
        if controls is None or "policy" in vars(self) or spare_bytes <= 0:
            return 0
        policy = controls.live_policy()
        self._policy_tree = copy.deepcopy(policy.to_tree())
        return sum(weights.nbytes for weights in policy.network.parameters())
