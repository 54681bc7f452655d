"""The commands that deal with many runs."""

import sys
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

import drl
from drl.cli.shared import Device, EvalEnv, Gamma, Imports, InitFrom, Network, NumEnvs, Quiet, Recipe, Set, Steps, fail
from drl.core.formatting import format_number


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Runs' folders, or folders that hold runs.")],
    out: Annotated[str, Option(metavar="DIR", help="For the page, its pictures and its CSV files.")],
) -> None:
    """Compare runs by their learning curves and final scores."""
    _print_report(drl.report(runs, out))


class SeveralEnvs(TyperCommand):
    """Reads `--env A B` as `--env A --env B`, since an option cannot take any number of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        for word in args:
            after_an_env = spelt_out[-2:-1] == ["--env"] or "".join(spelt_out[-1:]).startswith("--env=")
            spelt_out += ["--env", word] if after_an_env and not word.startswith("-") else [word]
        return super().parse_args(ctx, spelt_out)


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
    init_from: InitFrom = None,
    eval_env: EvalEnv = None,
    device: Device = None,
    assignments: Set = None,
    imports: Imports = None,
    quiet: Quiet = False,
) -> None:
    """Train and compare many environments, seeds and settings, on Ray."""
    result = drl.sweep(
        recipe, env, seeds=seeds, out=out, address=address,
        grid=grid or (), search=search or (), trials=trials, trials_at_once=trials_at_once,
        cores=cores, gpus=gpus, retries=retries, keep_replay=keep_replay,
        steps=steps, gamma=gamma, num_envs=num_envs, network=network, init_from=init_from, device=device,
        eval_env=eval_env, set=assignments or (), imports=imports or (), quiet=quiet,
    )  # fmt: skip
    if result.report:
        _print_report(result.report)
    if result.best:
        print("The best settings:", ", ".join(f"{key}={value}" for key, value in result.best.items()))
    if result.failures:
        path, reason = next(iter(result.failures.items()))
        fail(f"{len(result.failures)} of {len(result.failures) + len(result.runs)} runs failed. {path}: {reason}", 1)


def _print_report(written: "drl.Report") -> None:
    for note in written.notes:
        print(note, file=sys.stderr)
    for row in written.scores:
        if row["seeds"]:
            protocol = "" if row["protocol"] == "none" else f" ({row['protocol']} protocol)"
            score = "not evaluated" if row["score"] is None else format_number(row["score"])
            print(f"{row['env']}{protocol}, {row['agent']}: {score} (n={row['seeds']})")
    print(f"The report is {written.page}")
