"""Getting a run under way: check all that could refuse it, restore its state, and only then touch its folder."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from drl.algorithms import Algorithm, Resources, Trainer
from drl.algorithms.devices import choose_device
from drl.algorithms.fitting import Fit
from drl.algorithms.registry import validate_saved
from drl.algorithms.starting_point import StartingPoint
from drl.config.plugins import remember_parts
from drl.core.errors import UserError
from drl.core.extras import require_extra
from drl.core.formatting import format_number
from drl.core.records import State
from drl.core.seeds import Stream, generator
from drl.core.spelling import assignment, option
from drl.envs import EnvSource, Spaces
from drl.experiments.fine_tuning import start_of_run
from drl.experiments.origin import Origin
from drl.experiments.probing import Experiment
from drl.loops import Loop
from drl.planning import value_iteration
from drl.policies.policy import Policy
from drl.problems.maze import MOST_CELLS_PLANNED_UNASKED
from drl.runtime import machine
from drl.runtime.generators import load_global_state, seeded_globals
from drl.runtime.streams import forgiving_output
from drl.storage.checkpoint import Checkpoints
from drl.storage.events import EventLog
from drl.storage.folder import FolderInUse, Run, RunFolder, command_for
from drl.storage.record import Record
from drl.storage.trees import read_tree, write_tree
from drl.training.callbacks import Callbacks
from drl.training.env_settings import configure_source
from drl.training.monitor import Monitor
from drl.training.progress import ProgressDisplay
from drl.training.saving import Saver
from drl.training.scoring import Scorer
from drl.training.trainer import Training

TrainerBuilder: TypeAlias = Callable[[Algorithm, Resources], Trainer]


class Assignment(NamedTuple):
    """A call of `train` or `resume`, with its arguments read."""

    lead: Callable[[TrainerBuilder], Run]  # does the run, in a single process or on rank 0
    find_source: Callable[[Algorithm], EnvSource]  # another rank's environment, for the settings that rank 0 resolved


def build_alone(config: Algorithm, resources: Resources) -> Trainer:
    return config.with_lanes(resources.source.lanes).build_trainer(resources)


def enter_run(stack: ExitStack, config: Algorithm, spaces: Spaces) -> None:
    """Whatever state the caller is in, a run is built and trained in this one."""
    stack.enter_context(forgiving_output())
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(machine.as_current(choose_device(config.device, spaces)))
    stack.enter_context(seeded_globals(generator(config.seed, Stream.INITIALISATION, 2)))


def start_or_continue(
    config: Algorithm,
    source: EnvSource,
    folder: RunFolder,
    quiet: bool = False,
    origin: Origin | None = None,
    experiment: Experiment | None = None,
    is_new: bool = False,
    start: StartingPoint | None = None,
    *,
    callbacks: Callbacks | None = None,
    past_stop: bool = False,
    build: TrainerBuilder = build_alone,
) -> Run:
    """`origin` is recorded in the folder, and `experiment` has the `eval_env`.

    With `is_new`, no run that has a policy may be there.

    `start` is what `init_from` names, if that has been read already. A run that callbacks have stopped is finished
    if they are these `callbacks`, unless it is to go on `past_stop`.
    """
    callbacks = callbacks or Callbacks()
    remember_parts(folder.path, config.model_dump())
    cores = min(config.machine.threads or machine.usable_cores(), machine.usable_cores())
    checkpoints = Checkpoints(folder.state, cores)
    with ExitStack() as stack:
        enter_run(stack, config, source.spaces)
        display = stack.enter_context(closing(ProgressDisplay(quiet, bar=not config.log.updates)))
        saved = None
        if continuing := folder.saved_config() is not None:
            if is_new and folder.has_policy():
                raise _just_started(folder)
            if not checkpoints.file.exists() and (run := folder.complete(config)):
                display.say(f"{folder.path} is already finished, at {run.steps:,} steps.")
                return run
            stack.enter_context(folder.locked())
            saved = _load_state(config, source, folder, checkpoints)
        record = Record(**saved["record"]) if saved else Record()
        if saved and not validate_saved(saved["config"]).eval.scores_like(config.eval):
            record.score = None
        if record.stopped_by is not None and (past_stop or record.stopped_by != callbacks.checksum()):
            record.stopped_by = None
        if record.is_finished(config) and not _has_lost_files(folder, display):
            _announce_finished(config, folder, record, display)
            return folder.result(config, record)

        forget_counters = partial(_forget_counters, folder, experiment, experiment.checksums() if experiment else {})
        source = configure_source(source, config, Spaces.from_json(saved["spaces"]) if saved else None)
        eval_source = (experiment and experiment.eval_source) or source
        if not saved:
            # Its trial must use up none of the draws that build the environments, since a resume skips it.
            with seeded_globals(generator(config.seed, Stream.INITIALISATION, 2)):
                for each in dict.fromkeys([source, eval_source]):
                    each.require_trainable()
        if config.eval.clip_steps:
            require_extra("video", "imageio_ffmpeg")
            eval_source.rendering()  # refuses one that cannot render
        best_value = plan_maze(config, source)
        followed = _policy_to_follow(config, source, saved)
        start = start_of_run(config, folder, start) if config.init_from and not saved else None
        fit = config.fit(start, source.spaces) if start else None
        trainer = build(config.starting_with(fit), Resources(source, cores, followed.act if followed else None))
        loop = stack.enter_context(closing(trainer.loop))
        stack.enter_context(seeded_globals(generator(config.seed, Stream.GLOBALS, record.steps), trainer.device))
        folder.require_disk(trainer.checkpoint_bytes)
        _announce(config, source, trainer.device, display)
        if fit:
            fit.load_into(trainer.network())  # for a user's algorithm that does not call `initial_network`
            _announce_fit(config, fit, display)
        for note in trainer.notes:
            display.say(note)
        if best_value is not None:
            display.say(f"Planning gives the start a value of {format_number(best_value, digits=6, trim=True)}.")
        if saved:
            _restore(loop, saved, display)
            _announce_ended_schedules(config, loop.steps, validate_saved(saved["config"]).steps, display)
            load_global_state(saved.get("generators", {}), trainer.device)

        if not continuing:
            stack.enter_context(folder.locked())
            if folder.saved_config() is not None:
                raise _just_started(folder)
        if saved is None:
            checkpoints.file.unlink(missing_ok=True)
        if origin is not None:
            origin.write(folder.request)
        folder.write_config(config)
        if start:
            write_tree(folder.initial, "policy", start.tree)
        log = stack.enter_context(closing(EventLog(folder.path, loop.steps, saved and saved["events"])))
        monitor = Monitor(config, log, display, loop.steps, saved and saved["monitor"])
        stack.enter_context(machine.torch_settings(trainer.torch_threads, tf32=config.machine.precision != "float32"))
        saver = Saver(config, source, folder, trainer, record, checkpoints, log, monitor, followed, forget_counters)
        scorer = stack.enter_context(closing(Scorer(eval_source, cores, saver, display)))
        Training(saver, scorer, display, callbacks).run()
        if not quiet and (
            verdict := config.verdict(trainer.network(), source, None if config.eval_env else record.score)
        ):
            display.say(verdict)
    return folder.result(config, record)


def _policy_to_follow(config: Algorithm, source: EnvSource, saved: State | None) -> Policy | None:
    """A run that continues has its own copy, since the file may have changed."""
    if config.policy_to_follow is None:
        return None
    followed = Policy.from_tree(saved["followed"]) if saved else Policy.load(config.policy_to_follow)
    followed.require_fit(source)
    if followed.network.state_size:
        raise UserError(
            f"{config.policy_to_follow} is a recurrent policy, whose actions depend on more than the state, so its "
            "states have no values to predict. Give a policy that was trained without model.recurrent."
        )
    return followed


def _just_started(folder: RunFolder) -> FolderInUse:
    return FolderInUse(f"Another process has just started a run in {folder.path}. Use another {option('out')}.")


def _has_lost_files(folder: RunFolder, display: ProgressDisplay) -> bool:
    """A finished run that is started again writes them from its state, and takes no step."""
    with suppress(UserError, FileNotFoundError):
        read_tree(folder.policy, "policy")
        if folder.steps_saved():
            return False
    display.say(f"The policy or summary in {folder.path} is missing or damaged. Writing them again from its state.")
    return True


def _forget_counters(folder: RunFolder, experiment: Experiment | None, before: dict[str, int]) -> None:
    """Whatever training itself changes in the user's modules and files is not an edit."""
    if experiment is None or (origin := Origin.read(folder.request)) is None:
        return
    now = experiment.checksums()
    if (trimmed := origin.without({name for name in before if now.get(name) != before[name]})) != origin:
        trimmed.write(folder.request)


def _load_state(config: Algorithm, source: EnvSource, folder: RunFolder, checkpoints: Checkpoints) -> State | None:
    if not checkpoints.file.exists():
        if folder.has_policy():
            raise UserError(
                f"{folder.path} has a policy but no saved state to go on from. Use another {option('out')}."
            )
        return None
    saved = checkpoints.load()
    if saved["record"]["steps"] == 0 and not folder.has_policy():
        return None  # starting afresh gives the same run, and suits code that has been mended since
    if differences := validate_saved(saved["config"]).differences(config):  # config.toml has been edited
        raise UserError(f"The checkpoint in {folder.path} has other settings: {differences[0]}. Change it back.")
    if not (spaces := Spaces.from_json(saved["spaces"])).matches(source.spaces):
        raise UserError(
            f"The run in {folder.path} is for {spaces}, but {source.name} now has {source.spaces}. "
            f"Use another {option('out')}."
        )
    return saved


def plan_maze(config: Algorithm, source: EnvSource) -> float | None:
    """Refuses a maze in which no agent could learn the way. Returns the start's best value, if that is quick."""
    if (maze := source.maze) is None:
        return None
    if maze.cut_off()[maze.start]:
        raise UserError(f"In {source.name} no route leads from the start to an exit. drl solve shows the cells.")
    if config.gamma == 1 and maze.move_cost <= 0 and config.learns_to_act:
        raise UserError(
            f"With free moves and gamma 1, walking in circles is as good as leaving. Add {option('gamma', 0.99)}."
        )
    may_cycle = config.gamma == 1 and maze.may_pay_for_cycles
    if may_cycle or maze.cells.size <= MOST_CELLS_PLANNED_UNASKED:
        return value_iteration(maze.mdp(), config.gamma).start_value  # refuses a cycle with positive reward
    return None


def _announce(config: Algorithm, source: EnvSource, device: torch.device, display: ProgressDisplay) -> None:
    protocol = f" ({source.protocol} protocol)" if source.protocol else ""
    display.say(
        f"Training {config.recipe} on {source.name}{protocol}: {config.network} network, {device.type}, "
        f"gamma {config.gamma:g}, episodes cut at {config.max_episode_steps:,} steps."
    )
    if source.spaces.text_parts:
        display.say(f"Text is left out, so the agent does not see {' or '.join(source.spaces.text_parts)}.")


def _announce_finished(config: Algorithm, folder: RunFolder, record: Record, display: ProgressDisplay) -> None:
    reason, changes = "", [option("steps", 2 * record.steps)]
    if record.steps < config.steps and record.stopped_by is not None:
        reason, changes = ", where its callback stopped it", []
    elif record.steps < config.steps:
        changes = [assignment("goal.score", "inf")]
    further = command_for("resume", folder.path, config, *changes)
    display.say(f"{folder.path} is already finished, at {record.steps:,} steps{reason}. To go on: {further}")


def _announce_fit(config: Algorithm, fit: Fit, display: ProgressDisplay) -> None:
    """`quiet` does not hide that some weights were left out."""
    is_whole = not (fit.left_out or fit.fresh)
    (display if is_whole else ProgressDisplay(bar=False)).say(f"The run starts from {config.init_from}. {fit}")


def _announce_ended_schedules(config: Algorithm, steps: int, earlier_budget: int, display: ProgressDisplay) -> None:
    reached = max(steps, earlier_budget)
    ended = ", ".join(key for key, end in config.schedule_ends().items() if end <= reached)
    if ended and config.steps > earlier_budget:
        display.say(f"These schedules have ended by step {reached:,}, and hold their last values: {ended}.")


def _restore(loop: Loop, saved: State, display: ProgressDisplay) -> None:
    display.say(f"Resuming at step {saved['record']['steps']:,}: replaying each environment from its last seed.")
    loop.load_state_dict(saved.pop("loop"), display.show_resuming)
    if loop.not_restored:
        display.say(
            f"The environment is not deterministic: {loop.not_restored} did not come back to their saved state. Their "
            "randomness is not all from self.np_random, or more than numbers outlives their resets. An episode that "
            "did not repeat counts as truncated. Training goes on, but perhaps not bit for bit."
        )
