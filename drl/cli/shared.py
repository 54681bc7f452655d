"""The options that several commands take, and the way in which they all fail."""

import sys
from typing import Annotated, NoReturn

from typer import Argument, Option

# Numbers arrive as text, so that flags and files are read by the same code.
Steps = Annotated[str | None, Option(metavar="N", help="The run's total: 1000000, 1_000_000, 1e6 or 1M.")]
Gamma = Annotated[str | None, Option(metavar="G", help="The discount.")]
NumEnvs = Annotated[str | None, Option(metavar="N", help="Environments played at once.")]
Network = Annotated[str | None, Option(metavar="KIND", help="auto, tabular, linear, mlp, cnn, impala or module:Name.")]
EvalEnv = Annotated[str | None, Option(metavar="ID", help="Evaluate in this environment, not in --env.")]
InitFrom = Annotated[str | None, Option(metavar="RUN|FILE", help="Start from these trained weights.")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda[:N]|mps", help="auto takes a GPU only for images.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as dqn.n_step=3.")]
Imports = Annotated[list[str] | None, Option("--import", metavar="MODULE", help="A module of yours that is needed.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Plot = Annotated[str | None, Option(metavar="FILE", help="Also draw a picture: .png, .svg or .pdf.")]
Recipe = Annotated[str, Argument(metavar="RECIPE", help="A name from `drl list`, or a TOML file.")]
Saved = Annotated[str, Argument(metavar="RUN|FILE", help="A run's folder, or a .safetensors file.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
Episodes = Annotated[str, Option(metavar="N", help="Whole episodes to play.")]
EpisodeSeed = Annotated[str, Option(metavar="N", help="One seed gives the same episodes.")]
Env = Annotated[str | None, Option(metavar="ID", help="Default: the run's env. eval prefers its eval_env.")]


def fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
