"""Saving a DQN run with its full replay, and continuing it, beside Stable-Baselines3."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import speeds
from benchmarks.processes import in_new_process

_NUM_ENVS = 16


def _timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _megabytes(folder: str) -> float:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / 1e6


def _drl(env: str, steps: int) -> tuple[float, float, float]:
    """The replay is filled by random play. Resuming is the whole call, which also takes a turn and saves again."""
    import drl
    from drl.training.saving import Saver

    saves, save = [], Saver.save
    Saver.save = lambda saver: saves.append(_timed(partial(save, saver)))  # type: ignore[assignment, method-assign]
    settings = {"replay.capacity": steps, "dqn.warmup_steps": 2 * steps, "eval.episodes": 0}
    settings |= {"checkpoint.every_steps": 10 * steps, "checkpoint.every_seconds": 0, "num_envs": _NUM_ENVS}
    with tempfile.TemporaryDirectory() as out:
        run = drl.train("dqn", env, steps=steps, horizon_steps=10 * steps, out=out, set=settings, quiet=True)
        return saves[-1], _megabytes(out), _timed(partial(drl.resume, out, steps=run.steps + 1, quiet=True))


def _peer(env: str, steps: int) -> tuple[float, float, float]:
    """It writes its whole buffer whatever is in it, so only the pages need to be in use. Its environments restart."""
    from stable_baselines3 import DQN

    model = DQN(speeds.peer_policy(env), speeds.peer_envs(env, _NUM_ENVS), buffer_size=steps, device="cpu")
    model.replay_buffer.observations[:] = model.replay_buffer.next_observations[:] = 1

    def save() -> None:
        model.save(Path(out, "model"))
        model.save_replay_buffer(Path(out, "replay"))

    def resume() -> None:
        loaded = DQN.load(Path(out, "model"), speeds.peer_envs(env, _NUM_ENVS), device="cpu")
        loaded.load_replay_buffer(Path(out, "replay"))
        loaded.learn(1, reset_num_timesteps=False)

    with tempfile.TemporaryDirectory() as out:
        return _timed(save), _megabytes(out), _timed(resume)


def compare(env: str, steps: int) -> str:
    ours, theirs = in_new_process(_drl, env, steps), in_new_process(_peer, env, steps)
    measures = zip(("saving", "on disk", "resuming"), ("s", "MB", "s"), ours, theirs, strict=True)
    return "\n".join(
        f"{name}: {one:,.2f} {unit}, beside {other:,.2f} {unit} ({other / one:.2f}×)"
        for name, unit, one, other in measures
    )


ROWS = {
    "save-acrobot": partial(compare, "Acrobot-v1", 100_000),
    "save-qbert": partial(compare, "QbertNoFrameskip-v4", 20_000),
}
