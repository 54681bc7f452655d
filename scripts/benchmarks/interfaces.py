"""All that surrounds training, through the command line and through Python, beside Stable-Baselines3."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import speeds
from benchmarks.processes import command_seconds

_SB3_FIRST_STEPS = "from stable_baselines3 import PPO; PPO('MlpPolicy', 'CartPole-v1', n_steps=64).learn(64).save({!r})"


def _seconds(call: Callable[[], object], number: int = 1, repeat: int = 3) -> float:
    return statistics.median(timeit.repeat(call, number=number, repeat=repeat)) / number


def _line(name: str, ours: float, theirs: float) -> str:
    return f"\n  {name}: {ours * 1e3:,.4g} ms, beside {theirs * 1e3:,.4g} ms ({theirs / ours:.2f}×)"


def start_up() -> str:
    """A whole process that trains for 64 steps and saves."""

    def ours() -> None:
        with tempfile.TemporaryDirectory() as out:
            command_seconds("train", "ppo", "--env", "CartPole-v1", "--steps", "64", "--out", out, "--quiet")

    def theirs() -> None:
        with tempfile.TemporaryDirectory() as out:
            subprocess.run([sys.executable, "-c", _SB3_FIRST_STEPS.format(f"{out}/model")], check=True)

    importing = _seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True))
    one, other = _seconds(ours), _seconds(theirs)
    return f"{one:.2f} s, beside {other:.2f} s ({other / one:.2f}×)\nimporting torch alone: {importing:.2f} s"


def using_a_policy(name: str) -> str:
    """Untrained PPO with the same networks. Evaluation is in seconds a step, with 8 environments for the peer."""
    import numpy as np
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    import drl

    atari, envs = speeds.is_atari(name), speeds.peer_envs(name, 8)
    episodes = 16 if atari else 200
    with tempfile.TemporaryDirectory() as out:
        run = drl.train("ppo", name, steps=1, device="cpu", out=Path(out, "run"), set=["eval.episodes=1"], quiet=True)
        policy, model = drl.load(run), PPO(speeds.peer_policy(name), envs, n_steps=8, device="cpu")
        model.save(file := Path(out, "model"))
        lines = _line("loading", _seconds(lambda: drl.load(run)), _seconds(lambda: PPO.load(file, device="cpu")))
    observation = drl.make_env(name).reset(seed=0)[0]
    acting = (lambda: policy.act(observation)), (lambda: model.predict(observation, deterministic=True))
    lines += _line("one action", *(_seconds(act, number=300) for act in acting))
    batch = np.stack([observation] * 64)
    acting = (lambda: policy.act_batch(batch)), (lambda: model.predict(batch, deterministic=True))
    lines += _line("64 actions", *(_seconds(act, number=20) for act in acting))

    def per_step(play: Callable[[], list[int]]) -> float:
        began = time.perf_counter()
        steps = sum(play())
        return (time.perf_counter() - began) / steps

    ours = per_step(lambda: drl.evaluate(policy, episodes=episodes, sample=True).lengths)
    theirs = per_step(lambda: evaluate_policy(model, model.env, episodes, False, return_episode_rewards=True)[1])
    return lines + _line("a step of evaluation", ours, theirs * (4 if atari else 1))  # its Atari lengths are in frames


def commands() -> str:
    pong = str(Path(__file__).parents[2] / "checkpoints/pretrained/pong.safetensors")
    with tempfile.TemporaryDirectory() as out:
        lines = {
            "help": ["--help"],
            "list": ["list"],
            "eval of 10 games": ["eval", pong, "--episodes", "10"],
            "watch a game": ["watch", pong, "--out", f"{out}/a.mp4"],
            "watch a game with the overlay, as a GIF": ["watch", pong, "--out", f"{out}/a.gif", "--overlay"],
            "export": ["export", pong, "--out", f"{out}/a.onnx"],
        }
        return "".join(f"\n  {name}: {command_seconds(*line):.1f} s" for name, line in lines.items())


def long_runs() -> str:
    """Memory, and the time to resume, after a tenth and after all of a run ten times the usual length."""
    import psutil

    import drl
    from drl.training.saving import Saver

    lines, held, save = "", [], Saver.save

    def save_and_measure(saver: Saver) -> None:
        save(saver)
        held.append(psutil.Process().memory_info().rss)

    Saver.save = save_and_measure  # type: ignore[method-assign]
    for recipe, env, usual in (("dqn", "Acrobot-v1", 100_000), ("ppo", "CartPole-v1", 200_000)):
        resumes = []
        for steps in (usual, 10 * usual):
            held.clear()
            with tempfile.TemporaryDirectory() as out:
                run = drl.train(recipe, env, steps=steps, out=out, quiet=True)
                first, last = held[0], held[-1]
                resumes.append(command_seconds("resume", out, "--steps", str(run.steps + 1), "--quiet"))
        lines += f"\n  {recipe} on {env}: {first / 1e6:.0f} MB at the first save, {last / 1e6:.0f} MB at the last"
        lines += f"; resuming {resumes[0]:.1f} s early, {resumes[1]:.1f} s late"
    return lines


ROWS = {
    "start-up": start_up,
    "policy-lander": partial(using_a_policy, "LunarLander-v3"),
    "policy-seaquest": partial(using_a_policy, "SeaquestNoFrameskip-v4"),
    "commands": commands,
    "long-runs": long_runs,
}
