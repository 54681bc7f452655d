"""The commands that make a run, or plan in its place."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

from typer import Argument, Option

import drl
from drl.cli.shared import (
    Device,
    EvalEnv,
    Gamma,
    Imports,
    InitFrom,
    Json,
    Network,
    NumEnvs,
    Plot,
    Quiet,
    Recipe,
    Set,
    Steps,
)
from drl.core.formatting import format_number


def train(
    recipe: Recipe,
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id, Atari game or maze file.")] = None,
    steps: Steps = None,
    seed: Annotated[str | None, Option(metavar="N", help="One seed gives one run.")] = None,
    gamma: Gamma = None,
    num_envs: NumEnvs = None,
    network: Network = None,
    init_from: InitFrom = None,
    eval_env: EvalEnv = None,
    device: Device = None,
    out: Annotated[str | None, Option(metavar="RUN", help="Default: checkpoints/RECIPE-ENV-SEED.")] = None,
    assignments: Set = None,
    imports: Imports = None,
    explain: Annotated[bool, Option("--explain", help="Print each classic update with its numbers.")] = False,
    quiet: Quiet = False,
) -> None:
    """Train a recipe, or continue it if its folder holds the same run."""
    flags: dict[str, Any] = {"steps": steps, "seed": seed, "gamma": gamma, "num_envs": num_envs, "network": network}
    flags |= {"device": device, "init_from": init_from, "eval_env": eval_env}
    changes = [*(assignments or ()), *(["log.updates=true"] if explain else ())]
    with _one_message_per_machine():
        done = drl.train(recipe, env, out=out, set=changes, imports=imports or (), quiet=quiet, **flags)
    _print_run(done)


def resume(
    run: Annotated[str, Argument(metavar="RUN", help="The run's folder.")],
    steps: Steps = None,
    device: Device = None,
    assignments: Set = None,
    imports: Imports = None,
    quiet: Quiet = False,
) -> None:
    """Continue a run exactly where it stopped."""
    with _one_message_per_machine():
        done = drl.resume(run, steps=steps, device=device, set=assignments or (), imports=imports or (), quiet=quiet)
    _print_run(done)


def solve(
    env: Annotated[str, Argument(metavar="MAZE|ID", help="A maze file, or an environment with a table P.")],
    method: Annotated[str, Option(metavar="value-iteration|policy-iteration")] = "value-iteration",
    gamma: Annotated[float | None, Option(metavar="G", help="Default: 1; 0.8 for the robot.")] = None,
    plot: Plot = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="env_options.KEY=VALUE")] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Work out the exact values and best actions of a small problem."""
    with redirect_stdout(sys.stderr):
        plan = drl.solve(env, method, gamma, set=assignments or (), imports=imports or ())
    if plot:
        plan.plot(plot)
    print(json.dumps(plan.to_json()) if as_json else plan)


def list_recipes() -> None:
    """Show the recipes."""
    from drl.config.recipes import descriptions

    for name, description in descriptions().items():
        print(f"{name:<16}{description}")


@contextmanager
def _one_message_per_machine() -> Iterator[None]:
    """Under torchrun, only a machine's first rank reports an error that all ranks have."""
    from drl.runtime import ranks

    try:
        yield
    except Exception as error:
        if ranks.launch().local_rank and ranks.RELAYED in getattr(error, "__notes__", ()):
            sys.exit(0)  # on any other status, torchrun might kill the first rank before its message is out
        raise


def _print_run(run: "drl.Run") -> None:
    from drl.runtime import ranks
    from drl.storage.folder import command_for

    if ranks.launch().rank:
        return
    protocol = "" if run.config.protocol == "none" or run.config.eval_env else f" ({run.config.protocol} protocol)"
    score = "" if run.score is None else f" Score {format_number(run.score)} on {run.config.scored_env}{protocol}."
    print(f"{run.steps:,} steps in {run.seconds:,.1f} s.{score}")
    print(f"The policy, settings and logs are in {run.path}. Next:")
    print(f"  {command_for('eval', run.path, run.config)}")
    print(f"  tensorboard --logdir {shlex.quote(str(run.path))}")
    further = " --set goal.score=inf" if run.config.goal.score < float("inf") else ""
    print(f"  {command_for('resume', run.path, run.config)} --steps {2 * max(run.steps, run.config.steps)}{further}")
