"""How soon default PPO solves Gymnasium's vectorised CartPole."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

_SOLVED = 475
_CHECK_EVERY_STEPS = 5000


def cartpoles(size: int) -> Any:
    return gym.make_vec("CartPole-v1", size, vectorization_mode="vector_entry_point")


def time_to_solve(size: int, seed: int, clock: Callable[[], float]) -> str:
    """Until the policy averages 475 over 100 new episodes. The clock stands still for those, and for starting up."""
    import drl

    seconds, since, result = 0.0, 0.0, "not solved"

    def check(event: drl.Event) -> None:
        nonlocal seconds, since, result
        seconds += clock() - since
        if drl.evaluate(event.policy, partial(cartpoles, 100), episodes=100).mean >= _SOLVED:
            result = f"{seconds:.2f} s ({event.steps:,} steps)"
            event.stop()
        since = clock()

    class Timed(gym.vector.VectorWrapper[Any, Any, Any, Any, Any]):
        """Training's own reset is the last one before its first step."""

        def reset(self, **options: Any) -> Any:
            nonlocal since
            since = clock()
            return super().reset(**options)

    with tempfile.TemporaryDirectory() as out:
        settings = {"eval.episodes": 0, "log.every_steps": _CHECK_EVERY_STEPS}
        drl.train("ppo", lambda: Timed(cartpoles(size)), seed=seed, out=out, quiet=True, set=settings, callback=check)
    return result


def vector_cartpole(clock: Callable[[], float] = time.perf_counter) -> str:
    lines = (
        f"  {size} environments: {', '.join(time_to_solve(size, seed, clock) for seed in range(3))}"
        for size in (64, 256, 1024)
    )
    return "\n".join(["", *lines])


ROWS = {"vector-cartpole": vector_cartpole}
