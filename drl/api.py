"""The calls that `import drl` offers. The commands are thin covers over them."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from drl.algorithms.registry import validate
from drl.config.overrides import Settings, from_assignments, merge, read_count
from drl.config.plugins import adopt_parts, parts_of
from drl.config.schema import dotted
from drl.core.errors import UserError
from drl.core.spelling import option
from drl.envs import EnvFunction, find_env
from drl.envs.names import import_requested, module_list, module_of
from drl.experiments.matching import Placement, place
from drl.experiments.probing import Experiment
from drl.experiments.request import RecipeName, Request
from drl.experiments.resuming import require_same_ranks, require_same_task, resumed_origin
from drl.nets import PolicyNetwork
from drl.policies.evaluation import Evaluation, Evaluator, evaluation_settings
from drl.policies.functions import ActionFunction
from drl.policies.policy import Policy
from drl.policies.sources import eval_env_source, saved_source, scored_source
from drl.runtime import machine, ranks
from drl.runtime.streams import forgiving_output
from drl.storage.folder import FolderInUse, Run, RunFolder
from drl.training.callbacks import Callback, Callbacks
from drl.training.progress import ProgressDisplay
from drl.training.startup import Assignment, TrainerBuilder, build_alone, start_or_continue


def train(
    recipe: RecipeName,
    env: str | os.PathLike[str] | EnvFunction | None = None,
    *,
    callback: Callback | Sequence[Callback] | None = None,
    set: Iterable[str] | Mapping[str, Any] = (),
    imports: Collection[str] = (),
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Trains a recipe, or continues the run that this same call began. Returns a `Run`.

    In a script that torchrun starts, all ranks make this same call and train one run. Rank 0 runs the callbacks.

    Args:
        recipe: A name such as "ppo", a TOML file, or an algorithm of your own: its class, or "module:Name".
        env: A Gymnasium id, an Atari game, a maze file, or a function that makes an environment. It may also be a
            Gymnasium vector environment, or a function that makes one. The default is the recipe's `env`.
        callback: A function of a `drl.Event`, or a list of them. Called every `log.every_steps`, and at the end.
        set: Settings by their dotted keys, as `{"dqn.double": True}` or `["dqn.double=true"]`.
        imports: Names of your modules that a recipe file or `init_from` needs. A file cannot import code by itself.
        quiet: Hides the progress display.
        settings: Top-level settings, such as `steps`, `seed`, `gamma`, `num_envs`, `network`, `device` and `out`, or
            sections as dicts, such as `dqn={"double": True}`. `steps` is the total over all environments.
            `init_from` starts from trained weights: a run's folder, a .safetensors file, a `Run` or a `Policy`.
            `eval_env` is an id or a function for the environment to evaluate in, if that is not `env`.
    """
    callbacks = Callbacks(callback)

    def prepare() -> Assignment:
        request = Request(recipe, _changes(set, {"env": env, **settings}), imports)
        return Assignment(partial(_train, request, quiet, callbacks), request.source_for)

    return _on_all_ranks(prepare)


def _on_all_ranks(prepare: Callable[[], Assignment]) -> Run:
    """Ranks read their arguments after they have met, so that all of them hear of a mistake."""
    if ranks.launch().size == 1:
        return prepare().lead(build_alone)
    from drl.training.parallel import train_together

    return train_together(prepare)


def _train(request: Request, quiet: bool, callbacks: Callbacks, build: TrainerBuilder) -> Run:
    found = place(request)
    try:
        return _start(request, found, quiet, callbacks, build)
    except FolderInUse:
        # Different requests that start together all find the same default folder free.
        if request.out or not found.is_new or not found.folder.wait_for_run():
            raise
    return _start(request, place(request), quiet, callbacks, build)


def _start(request: Request, found: Placement, quiet: bool, callbacks: Callbacks, build: TrainerBuilder) -> Run:
    _tell(found.notes)
    experiment = request.experiment(found.config)
    return start_or_continue(
        found.config,
        request.source,
        found.folder,
        quiet,
        found.origin,
        experiment,
        found.is_new,
        request.start,
        callbacks=callbacks,
        build=build,
    )


def resume(
    run: str | os.PathLike[str],
    env: EnvFunction | None = None,
    *,
    eval_env: EnvFunction | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    set: Iterable[str] | Mapping[str, Any] = (),
    imports: Collection[str] = (),
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Continues a run exactly from its last checkpoint, even if a callback stopped it. Returns a `Run`.

    Args:
        run: A `Run`, or its folder.
        env, eval_env: The functions that make the environments. Needed only if the run was given functions.
        callback, set, imports, quiet: As in `train`.
        settings: `steps` is the run's new total. `device` and the sections `goal`, `eval`, `checkpoint`, `log` and
            `machine` may change too.
    """
    callbacks, folder = Callbacks(callback), RunFolder(run)

    def prepare() -> Assignment:
        import_requested(imports)
        changes = merge(*map(adopt_parts, _changes(set, settings)))
        lead = partial(_resume, folder, changes, env, eval_env, imports, quiet, callbacks)
        return Assignment(lead, lambda config: saved_source(config, env, imports))

    with parts_of(folder.path):
        return _on_all_ranks(prepare)


def _resume(
    folder: RunFolder,
    changes: Settings,
    env: EnvFunction | None,
    eval_env: EnvFunction | None,
    imports: Collection[str],
    quiet: bool,
    callbacks: Callbacks,
    build: TrainerBuilder,
) -> Run:
    if not folder.config.is_file() or (saved := folder.saved_config()) is None:
        raise UserError(f"There is no run in {folder.path}. Give the folder that holds its config.toml.")
    require_same_ranks(folder, saved)
    # The device that was asked for may be on another machine.
    here = {} if machine.has_device(saved.device) else {"device": "auto"}
    config = validate(merge(saved.model_dump(), here, changes))
    if config.init_from != saved.init_from:
        raise UserError(f"{folder.path} has started already. To start from other weights, train a new run.")
    source = saved_source(saved, env, imports)
    evaluated = saved.model_copy(update={"eval": config.eval})
    experiment = Experiment(source, config, eval_env_source(evaluated, eval_env, imports))
    require_same_task(folder, saved, config, experiment)
    origin, notes = resumed_origin(folder, saved, source, experiment, dotted(changes))
    _tell(notes)
    return start_or_continue(
        config, source, folder, quiet, origin, experiment, callbacks=callbacks, past_stop=True, build=build
    )


def load(path: str | os.PathLike[str], device: str = "cpu", *, imports: Collection[str] = ()) -> Policy:
    """Loads a `Policy`. It runs no code from the file.

    Args:
        path: A .safetensors file. A `Run` or its folder gives the run's latest policy.
        device: "cpu", "cuda", a numbered GPU such as "cuda:1", "mps" or "auto".
        imports: Names of the modules that define the policy's network, loss or algorithm, if those are your own.
    """
    return Policy.load(path, device, imports)


def evaluate(
    policy: Policy | str | os.PathLike[str] | Callable[..., Any],
    env: str | os.PathLike[str] | EnvFunction | None = None,
    *,
    env_options: Mapping[str, Any] | None = None,
    max_episode_steps: int | str | None = None,
    episodes: int | str = 30,
    seed: int | str = 0,
    epsilon: float | None = None,
    sample: bool | None = None,
    imports: Collection[str] = (),
    quiet: bool = True,
) -> Evaluation:
    """Plays whole episodes. Returns an `Evaluation`, with scores in the environment's units.

    Args:
        policy: A `Policy`, a `Run`, a run's folder or a .safetensors file. Or a function from one observation to an
            action, which plays one episode at a time. If the function has a parameter `mask`, it gets the action mask.
        env: An id, or a function that makes the environment. The default is the run's `eval_env`, or else its `env`.
        env_options: Keywords for the id's environment. They replace the run's, key by key.
        max_episode_steps: Truncates each episode after this many steps.
        episodes: How many to play.
        seed: One seed gives the same episodes to every policy and function.
        epsilon: The probability of a random action. The default is the run's `eval.epsilon`, or 0 for a function.
        sample: Whether a policy-gradient or SAC policy samples its actions. The default is the run's `eval.sample`.
        imports: As in `load`.
        quiet: If false, a long evaluation shows its progress on stderr.
    """
    seed = read_count("seed", seed)
    limit = None if max_episode_steps is None else read_count("max_episode_steps", max_episode_steps)
    if not isinstance(env_options, Mapping | None):
        raise UserError(f"env_options must be a dict, not {env_options!r:.100}.")
    player: Policy | ActionFunction
    if callable(policy) and not isinstance(policy, PolicyNetwork):
        if env is None:
            raise UserError(
                f"A function has no environment of its own. Add one, such as {option('env', 'CartPole-v1')}."
            )
        import_requested(imports)
        settings = evaluation_settings(None, episodes=episodes, epsilon=epsilon, sample=sample)
        source = find_env(env, env_options, limit)
        player = ActionFunction(policy, source.spaces)
    elif isinstance(policy, Policy | str | os.PathLike):
        player = policy if isinstance(policy, Policy) else load(policy, imports=imports)
        settings = evaluation_settings(player, episodes=episodes, epsilon=epsilon, sample=sample)
        if isinstance(policy, Run):  # this process trained it, so its modules were allowed then
            trained_in = filter(None, map(module_of, (policy.config.env, policy.config.eval_env)))
            imports = [*module_list(imports), *trained_in]
        source = scored_source(player.config, env, imports, env_options, limit)
    else:
        raise UserError(
            f"evaluate takes a policy, a run, a file or a function of the observation, not {policy!r:.100}."
        )
    with closing(Evaluator(source, machine.usable_cores())) as evaluator, closing(ProgressDisplay(quiet)) as display:
        return evaluator.evaluate(
            player, settings.episodes, seed, settings.epsilon, settings.sample, progress=display.show_evaluation
        )


def _changes(assignments: Iterable[str] | Mapping[str, Any], keywords: Settings) -> list[Settings]:
    return [{key: value for key, value in keywords.items() if value is not None}, *from_assignments(assignments)]


def _tell(notes: Iterable[str]) -> None:
    """These say which run a result belongs to, so `quiet` does not hide them."""
    with forgiving_output():
        for note in notes:
            ProgressDisplay(bar=False).say(note)
