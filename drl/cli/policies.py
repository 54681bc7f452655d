"""The commands that use a saved policy."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option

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
    policy: Saved,
    episodes: Episodes = "30",
    seed: EpisodeSeed = "0",
    env: Env = None,
    device: Device = "cpu",
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Score a saved policy."""
    with redirect_stdout(sys.stderr):  # environments may print
        loaded = drl.load(policy, device or "cpu", imports=imports or ())
        result = drl.evaluate(loaded, env, episodes=episodes, seed=seed, imports=imports or (), quiet=False)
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
    """Film a saved policy, and score the episodes that are filmed."""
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
    """Print the Q-table that an agent has learned, or draw the bicycle's progress."""
    print(drl.show(run, plot, imports=imports or ()))
