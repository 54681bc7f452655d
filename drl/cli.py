"""The `drl` command. Heavy imports wait until a command runs."""

import errno
import json
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option
from typer.core import TyperCommand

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
Gamma = Annotated[str | None, Option(metavar="G", help="The discount.")]
NumEnvs = Annotated[str | None, Option(metavar="N", help="Environments played at once.")]
Network = Annotated[str | None, Option(metavar="KIND", help="auto, tabular, linear, mlp, cnn or impala.")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda|mps", help="auto takes a GPU where it is faster.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as dqn.n_step=3.")]
Imports = Annotated[list[str] | None, Option("--import", metavar="MODULE", help="Your module, for its environment.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Plot = Annotated[str | None, Option(metavar="FILE", help="Also draw a picture: .png, .svg or .pdf.")]
Recipe = Annotated[str, Argument(metavar="RECIPE", help="A name from `drl list`, or a TOML file.")]
Saved = Annotated[str, Argument(metavar="RUN|FILE", help="A run's folder, or a .safetensors file.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]


@app.command()
def train(
    recipe: Recipe,
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id, Atari game or maze file.")] = None,
    steps: Steps = None,
    seed: Annotated[str | None, Option(metavar="N", help="One seed gives one run.")] = None,
    gamma: Gamma = None,
    num_envs: NumEnvs = None,
    network: Network = None,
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
    _print_run(drl.train(recipe, env, out=out, set=changes, imports=imports or (), quiet=quiet, **flags))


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
    _print_run(drl.resume(run, steps=steps, device=device, set=assignments or (), imports=imports or (), quiet=quiet))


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


@app.command()
def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Runs' folders, or folders that hold runs.")],
    out: Annotated[str, Option(metavar="DIR", help="For the page, its pictures and its CSV files.")],
) -> None:
    """Compare runs: learning curves, final scores and human-normalised Atari scores."""
    _print_report(drl.report(runs, out))


class _SeveralEnvs(TyperCommand):
    """Reads `--env A B` as `--env A --env B`, since an option cannot take any number of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        for word in args:
            after_an_env = spelt_out[-2:-1] == ["--env"] or "".join(spelt_out[-1:]).startswith("--env=")
            spelt_out += ["--env", word] if after_an_env and not word.startswith("-") else [word]
        return super().parse_args(ctx, spelt_out)


@app.command(cls=_SeveralEnvs)
def sweep(
    recipe: Recipe,
    seeds: Annotated[str, Option(metavar="N", help="Seeds 0 to N-1 of everything.")],
    out: Annotated[str, Option(metavar="DIR", help="For the runs and their report.")],
    env: Annotated[list[str] | None, Option(metavar="ID...", help="Ids, games, mazes, atari-5 or atari-57.")] = None,
    address: Annotated[str | None, Option(metavar="RAY_ADDRESS", help="auto or HOST:PORT. Default: local.")] = None,
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="Try every combination.")] = None,
    search: Annotated[list[str] | None, Option(metavar="KEY=A,B|LOW..HIGH[:log]", help="Let Optuna choose.")] = None,
    trials: Annotated[str, Option(metavar="N", help="Settings that a search tries.")] = "20",
    trials_at_once: Annotated[str, Option(metavar="N", help="Trials that a search has under way.")] = "4",
    cores: Annotated[str | None, Option(metavar="N", help="For each run. Default: an even share.")] = None,
    gpus: Annotated[float | None, Option(metavar="SHARE", help="Of a GPU for each run, such as 0.25.")] = None,
    retries: Annotated[str, Option(metavar="N", help="Of a run that crashes or loses its node.")] = "3",
    keep_replay: Annotated[bool, Option("--keep-replay", help="So that finished runs can go further.")] = False,
    steps: Steps = None,
    gamma: Gamma = None,
    num_envs: NumEnvs = None,
    network: Network = None,
    device: Device = None,
    assignments: Set = None,
    imports: Imports = None,
    quiet: Quiet = False,
) -> None:
    """Train many environments, seeds and settings on Ray, and report on them."""
    result = drl.sweep(
        recipe, env, seeds=seeds, out=out, address=address,
        grid=grid or (), search=search or (), trials=trials, trials_at_once=trials_at_once,
        cores=cores, gpus=gpus, retries=retries, keep_replay=keep_replay,
        steps=steps, gamma=gamma, num_envs=num_envs, network=network, device=device,
        set=assignments or (), imports=imports or (), quiet=quiet,
    )  # fmt: skip
    if result.report:
        _print_report(result.report)
    if result.best:
        print("The best settings:", ", ".join(f"{key}={value}" for key, value in result.best.items()))
    if result.failures:
        path, reason = next(iter(result.failures.items()))
        _fail(f"{len(result.failures)} of {len(result.failures) + len(result.runs)} runs failed. {path}: {reason}", 1)


@app.command("list")
def list_recipes() -> None:
    """Show the recipes."""
    from drl.run.recipe_files import descriptions

    for name, description in descriptions().items():
        print(f"{name:<16}{description}")


def _print_run(run: "drl.Run") -> None:
    from drl.run.folder import command_for

    protocol = "" if run.config.protocol == "none" else f" ({run.config.protocol} protocol)"
    print(f"{run.steps:,} steps in {run.seconds:,.1f} s. Score {run.score:.2f} on {run.config.env}{protocol}.")
    print(f"The policy, settings and logs are in {run.path}. Next:")
    print(f"  {command_for('eval', run.path, run.config)}")
    print(f"  tensorboard --logdir {shlex.quote(str(run.path))}")
    further = " --set goal.score=inf" if run.config.goal.score < float("inf") else ""
    print(f"  {command_for('resume', run.path, run.config)} --steps {2 * max(run.steps, run.config.steps)}{further}")


def _print_report(written: "drl.Report") -> None:
    for note in written.notes:
        print(note, file=sys.stderr)
    for row in written.scores:
        if row["seeds"]:
            protocol = "" if row["protocol"] == "none" else f" ({row['protocol']} protocol)"
            print(f"{row['env']}{protocol}, {row['agent']}: {row['score']:.2f} (n={row['seeds']})")
    print(f"The report is {written.page}")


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
