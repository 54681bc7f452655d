"""The `drl` command. Heavy imports wait until a command runs."""

import errno
import json
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

import drl
from drl.core.errors import NumericalError, UserError

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)

app = typer.Typer(
    help="Train, evaluate and inspect reinforcement learning agents, from small mazes to Atari.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Numbers arrive as text, so that flags and files are read by the same code.
Steps = Annotated[str | None, Option(metavar="N", help="The run's total: 1000000, 1_000_000, 1e6 or 1M.")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda|mps", help="auto takes a GPU where it is faster.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as dqn.n_step=3.")]
Imports = Annotated[list[str] | None, Option("--import", metavar="MODULE", help="Your module, for its environment.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Plot = Annotated[str | None, Option(metavar="FILE", help="Also draw a picture: .png, .svg or .pdf.")]
Saved = Annotated[str, Argument(metavar="RUN|FILE", help="A run's folder, or a .safetensors file.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]


@app.command()
def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A name from `drl list`, or a TOML file.")],
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id, Atari game or maze file.")] = None,
    steps: Steps = None,
    seed: Annotated[str | None, Option(metavar="N", help="One seed gives one run.")] = None,
    gamma: Annotated[str | None, Option(metavar="G", help="The discount.")] = None,
    num_envs: Annotated[str | None, Option(metavar="N", help="Environments played at once.")] = None,
    network: Annotated[str | None, Option(metavar="KIND", help="auto, tabular, linear, mlp, cnn or impala.")] = None,
    device: Device = None,
    out: Annotated[str | None, Option(metavar="RUN", help="Default: checkpoints/RECIPE-ENV-SEED.")] = None,
    assignments: Set = None,
    imports: Imports = None,
    explain: Annotated[bool, Option("--explain", help="Print each classic update with its numbers.")] = False,
    quiet: Quiet = False,
) -> None:
    """Train a recipe, or continue it if its folder holds the same run."""
    flags = {"steps": steps, "seed": seed, "gamma": gamma, "num_envs": num_envs, "network": network, "device": device}
    changes = [*(assignments or ()), *(["log.updates=true"] if explain else ())]
    _report(drl.train(recipe, env, out=out, set=changes, imports=imports or (), quiet=quiet, **flags))


@app.command()
def resume(
    run: Annotated[str, Argument(metavar="RUN", help="The run's folder.")],
    steps: Steps = None,
    device: Device = None,
    assignments: Set = None,
    imports: Imports = None,
    quiet: Quiet = False,
) -> None:
    """Continue a run exactly where it stopped."""
    _report(drl.resume(run, steps=steps, device=device, set=assignments or (), imports=imports or (), quiet=quiet))


@app.command("eval")
def evaluate(
    policy: Saved,
    episodes: Annotated[str, Option(metavar="N", help="Whole episodes to play.")] = "30",
    seed: Annotated[str, Option(metavar="N", help="One seed gives the same episodes.")] = "0",
    env: Annotated[str | None, Option(metavar="ID", help="Default: the one it was trained on.")] = None,
    device: Device = "cpu",
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Score a saved policy."""
    with redirect_stdout(sys.stderr):  # environments may print
        loaded = drl.load(policy, device or "cpu")
        result = drl.evaluate(loaded, env, episodes=episodes, seed=seed, imports=imports or ())
    print(json.dumps(result.to_json()) if as_json else f"Score: {result}")


@app.command()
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


@app.command()
def show(run: Saved, plot: Plot = None, imports: Imports = None) -> None:
    """Print the Q-table that an agent has learned, or draw the bicycle's progress."""
    print(drl.show(run, plot, imports=imports or ()))


@app.command("list")
def list_recipes() -> None:
    """Show the recipes."""
    from drl.run.recipe_files import descriptions

    for name, description in descriptions().items():
        print(f"{name:<16}{description}")


def _report(run: "drl.Run") -> None:
    from drl.run.folder import command_for

    protocol = "" if run.config.protocol == "none" else f" ({run.config.protocol} protocol)"
    print(f"{run.steps:,} steps in {run.seconds:,.1f} s. Score {run.score:.2f} on {run.config.env}{protocol}.")
    print(f"The policy, settings and logs are in {run.path}. Next:")
    print(f"  {command_for('eval', run.path, run.config)}")
    print(f"  tensorboard --logdir {shlex.quote(str(run.path))}")
    further = " --set goal.score=inf" if run.config.goal.score < float("inf") else ""
    print(f"  {command_for('resume', run.path, run.config)} --steps {2 * max(run.steps, run.config.steps)}{further}")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    sys.path.append(str(Path.cwd()))  # for module:Id and --import; last, so that it shadows nothing
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(arguments, prog_name="drl")
    except UserError as error:
        _fail(str(error), 2)
    except NumericalError as error:
        _fail(str(error), 1)
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        _fail(f"Cannot write: {error}. The last checkpoint is whole: mend the cause, and run this again.", 1)
    sys.exit(0)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
