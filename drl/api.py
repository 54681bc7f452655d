"""The calls that `import drl` offers. The commands are thin covers over them."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from typing import Any

from drl.core.errors import UserError
from drl.envs import EnvFunction
from drl.envs.names import import_requested
from drl.run import machine
from drl.run.config import Config
from drl.run.evaluation import Evaluation, Evaluator
from drl.run.folder import Run, RunFolder, default_path
from drl.run.policy import Policy
from drl.run.progress import ProgressDisplay
from drl.run.request import Request, saved_source
from drl.run.sections import Eval
from drl.run.settings import Settings, from_assignments, merge, read_count, validate
from drl.run.startup import start_or_continue
from drl.run.user_parts import adopt_parts


def train(
    recipe: str | os.PathLike[str],
    env: str | os.PathLike[str] | EnvFunction | None = None,
    *,
    set: Iterable[str] | Mapping[str, Any] = (),
    imports: Collection[str] = (),
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Trains a recipe, given by name or as a TOML file, and continues the run if its folder already holds it.

    Keywords are top-level settings (`steps`, `seed`, `gamma`, `num_envs`, `network`, `device`, `out`) or whole
    sections (`dqn={"double": True}`). `set` takes `["dqn.double=true"]` or `{"dqn.double": True}`.
    """
    request = Request(recipe, _changes(set, {"env": env, **settings}), imports)
    config = request.resolve()
    folder = RunFolder(request.out or default_path(config))
    if (saved := folder.saved_config()) is not None:
        config = request.resolve(continued=saved)
        _require_same_run(folder, saved, config, "Use another --out, or drl resume to continue that one.")
    return start_or_continue(config, request.source, folder, quiet)


def resume(
    run: str | os.PathLike[str],
    env: EnvFunction | None = None,
    *,
    set: Iterable[str] | Mapping[str, Any] = (),
    imports: Collection[str] = (),
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Continues a run exactly. `steps` is its new total. `env` is needed if the run had a function there."""
    folder = RunFolder(run)
    if not folder.config.is_file() or (saved := folder.saved_config()) is None:
        raise UserError(f"There is no run in {folder.path}. Give the folder that holds its config.toml.")
    # The device that was asked for may be on another machine.
    here = {} if machine.has_device(saved.device) else {"device": "auto"}
    config = validate(merge(saved.model_dump(), here, *map(adopt_parts, _changes(set, settings))))
    source = saved_source(saved, env, imports)
    _require_same_run(folder, saved, config, "To change that, train a new run.")
    return start_or_continue(config, source, folder, quiet)


def load(path: str | os.PathLike[str], device: str = "cpu", *, imports: Collection[str] = ()) -> Policy:
    """A run folder's latest policy, or the one in a .safetensors file. It runs no code but that of `imports`."""
    import_requested(imports)
    return Policy.load(path, device)


def evaluate(
    policy: Policy | str | os.PathLike[str],
    env: str | os.PathLike[str] | EnvFunction | None = None,
    *,
    episodes: int | str = 30,
    seed: int | str = 0,
    epsilon: float | None = None,
    sample: bool | None = None,
    imports: Collection[str] = (),
    quiet: bool = True,
) -> Evaluation:
    """Plays whole episodes. `env`, `epsilon` and `sample` default to those of the policy's own evaluations.

    With `quiet=False`, a long evaluation shows its progress on stderr.
    """
    policy = policy if isinstance(policy, Policy) else load(policy, imports=imports)
    settings = evaluation_settings(policy, episodes=episodes, epsilon=epsilon, sample=sample)
    seed = read_count("seed", seed)
    source = saved_source(policy.config, env, imports)
    with closing(Evaluator(source, machine.usable_cores())) as evaluator, closing(ProgressDisplay(quiet)) as display:
        return evaluator.evaluate(
            policy, settings.episodes, seed, settings.epsilon, settings.sample, progress=display.show_evaluation
        )


def evaluation_settings(policy: Policy, **changes: Any) -> Eval:
    """The policy's own, but for the changes that are not None."""
    return validate(merge(policy.config.model_dump(), {"eval": merge(*_changes((), changes))})).eval


def _changes(assignments: Iterable[str] | Mapping[str, Any], keywords: Settings) -> list[Settings]:
    return [{key: value for key, value in keywords.items() if value is not None}, *from_assignments(assignments)]


def _require_same_run(folder: RunFolder, saved: Config, config: Config, advice: str) -> None:
    if differences := saved.differences(config):
        raise UserError(f"{folder.path} holds a different run: its {'; '.join(differences[:3])}. {advice}")
