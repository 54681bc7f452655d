"""The commands that use a saved policy."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import drl
from drl.cli.shared import (
    Device,
    Env,
    Episodes,
    EpisodeSeed,
    Imports,
    Json,
    Plot,
    Saved,
)


def evaluate(
    policy: Annotated[
        str, Argument(metavar="RUN|FILE", help="A run's folder, a .safetensors file, or module:function.")
    ],
    episodes: Episodes = "30",
    seed: EpisodeSeed = "0",
    env: Env = None,
    assignments: Annotated[
        list[str] | None, Option("--env-options", "--set", metavar="KEY=VALUE", help="One of the env_options.")
    ] = None,
    max_episode_steps: Annotated[str | None, Option(metavar="N", help="Cut each episode there.")] = None,
    epsilon: Annotated[
        float | None, Option(metavar="P", help="The probability of a random action. Default: the run's.")
    ] = None,
    sample: Annotated[bool | None, Option(help="Sample the policy's actions. Default: the run's.")] = None,
    device: Device = "cpu",
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Score a saved policy, or a function that chooses actions."""
    from drl.config.overrides import from_assignments, merge
    from drl.config.plugins import PART_NAME, locate
    from drl.envs.names import import_user_module

    options = merge(*from_assignments([text.removeprefix("env_options.") for text in assignments or ()]))
    limit = options.pop("max_episode_steps", max_episode_steps)
    with redirect_stdout(sys.stderr):  # environments may print
        if is_function := PART_NAME.fullmatch(policy) and not Path(policy).exists():
            import_user_module(policy.partition(":")[0])
        player = locate(policy) if is_function else drl.load(policy, device or "cpu", imports=imports or ())
        result = drl.evaluate(
            player, env, env_options=options, max_episode_steps=limit,
            episodes=episodes, seed=seed, epsilon=epsilon, sample=sample, imports=imports or (), quiet=False,
        )  # fmt: skip
    print(json.dumps(result.to_json()) if as_json else f"Score: {result}")


def watch(
    policy: Saved,
    out: Annotated[str, Option(metavar="FILE", help="An .mp4 or a .gif.")],
    episodes: Episodes = "1",
    seed: EpisodeSeed = "0",
    env: Env = None,
    max_steps: Annotated[str | None, Option(metavar="N", help="Cut each episode there.")] = None,
    overlay: Annotated[bool, Option("--overlay", help="Show action values or probabilities too.")] = False,
    imports: Imports = None,
) -> None:
    """Record a video of a saved policy, and score the episodes in it."""
    result = drl.watch(
        policy, out, env, episodes=episodes, seed=seed, max_steps=max_steps, overlay=overlay, imports=imports or ()
    )
    print(f"Score: {result}\nThe video is {out}")


def export(
    policy: Saved, out: Annotated[str, Option(metavar="FILE", help="An .onnx file.")], imports: Imports = None
) -> None:
    """Write a saved policy as ONNX, with its preprocessing inside."""
    print(f"The policy is {drl.export(policy, out, imports=imports or ())}")


def show(run: Saved, plot: Plot = None, imports: Imports = None) -> None:
    """Print an agent's Q-table or values, or the bicycle's progress."""
    print(drl.show(run, plot, imports=imports or ()))
