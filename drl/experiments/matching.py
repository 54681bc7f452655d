"""Which run is this? Finding the folder that a request describes, and refusing one that holds another run.

Only what the user asked for is compared, then and now. So a recipe may improve, and a run keeps its settings.
"""

import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from drl.algorithms import Algorithm
from drl.algorithms.registry import validate
from drl.config.overrides import from_assignments, merge
from drl.config.recipes import earlier_releases
from drl.config.schema import FREE_TO_CHANGE, dotted
from drl.core.errors import UserError
from drl.core.spelling import assignment, option
from drl.envs.names import FUNCTION_PREFIX, without_checksum
from drl.experiments.idle_settings import IdleSettings
from drl.experiments.origin import Origin
from drl.experiments.probing import Evidence
from drl.experiments.request import Request
from drl.experiments.resuming import require_same_ranks
from drl.runtime import ranks
from drl.storage.folder import RunFolder, command_for, default_name, file_name

_DEFAULT_PARENT = Path("checkpoints")
_BUDGET_KEYS = ("steps", "horizon_steps")
_MOST_NAMED = 3


@dataclass(frozen=True)
class Placement:
    """Where a request's run goes, and with which settings."""

    folder: RunFolder
    config: Algorithm
    origin: Origin
    is_new: bool
    notes: list[str] = field(default_factory=list)  # for the user, even when progress is not shown


class DifferentRun(Exception):
    def __init__(self, differences: list[str], way_on: str = "") -> None:
        super().__init__(f"its {'; '.join(differences[:_MOST_NAMED])}")
        self.way_on = way_on


class EditedCode(DifferentRun):
    """The settings are the same."""


def place(request: Request) -> Placement:
    """An explicit folder must hold this run or none. A default one gets a suffix if it holds another."""
    if request.out:
        return _place_in(request, RunFolder(request.out))
    notes = []
    for folder in _namesakes(request, _DEFAULT_PARENT):
        try:
            return _continuation(request, folder)
        except DifferentRun as difference:
            notes.append(f"{folder.path} holds a different run: {difference}.")
    config, origin = request.resolve(), _new_origin(request)
    path = next(path for path in _paths(request, config, origin) if RunFolder(path).saved_config() is None)
    return Placement(RunFolder(path), config, origin, True, [f"{note} This one goes in {path}." for note in notes[:1]])


def _place_in(request: Request, folder: RunFolder, allow_idle: bool = False) -> Placement:
    if (saved := folder.saved_config()) is not None:
        require_same_ranks(folder, saved)
        try:
            return _continuation(request, folder)
        except DifferentRun as difference:
            # One that failed before it had a policy starts again, once its code is mended.
            if folder.has_policy() or not isinstance(difference, EditedCode):
                if not allow_idle:
                    _refuse_idle_settings(request)
                way_on = difference.way_on or f"or continue that run with: {command_for('resume', folder.path, saved)}"
                raise UserError(
                    f"{folder.path} holds a different run: {difference}. Use another {option('out')}, {way_on}"
                ) from None
    return Placement(folder, request.resolve(), _new_origin(request, allow_idle), True)


def place_in_sweep(request: Request, parent: Path) -> Placement:
    """A sweep's folder is explicit. A setting may be idle in some of its runs, so the caller checks those."""
    for folder in _namesakes(request, parent):
        with suppress(DifferentRun):
            return _continuation(request, folder)
    name = default_name(request.recipe.name, request.source.name, request.seed)
    return _place_in(request, RunFolder(parent / name), allow_idle=True)


def _namesakes(request: Request, parent: Path) -> list[RunFolder]:
    """The runs that have this request's default name, with or without a suffix."""
    env = request.source.name
    recipes = {request.recipe.name, request.recipe.name.partition(".")[0]}  # format 2 cut a name at its first dot
    pattern = "|".join(re.escape(default_name(recipe, env, request.seed)) for recipe in recipes)
    if env.startswith(FUNCTION_PREFIX):  # the checksum in its name varies if the environment is built at random
        pattern = pattern.replace(re.escape(file_name(env)), re.escape(file_name(without_checksum(env))) + r"-\w{8}")
    paths = sorted(path for path in parent.glob("*") if re.fullmatch(rf"({pattern})(-[0-9a-f]{{6}})?", path.name))
    return [folder for folder in map(RunFolder, paths) if folder.holds_run()]


def _paths(request: Request, config: Algorithm, origin: Origin) -> Iterator[Path]:
    """The suffix comes from the request, so that different ones that start together do not meet again."""
    name = default_name(config.recipe, config.env, config.seed)
    yield _DEFAULT_PARENT / name
    for attempt in count():
        checksum = zlib.crc32(f"{config!r} {origin.checksums} {attempt}".encode())
        yield _DEFAULT_PARENT / f"{name}-{checksum >> 8:06x}"


def _refuse_idle_settings(request: Request) -> None:
    if idle := request.idle_settings(request.resolve()):
        raise IdleSettings(idle)


def _new_origin(request: Request, allow_idle: bool = False) -> Origin:
    config = request.resolve()
    if not allow_idle:
        _refuse_idle_settings(request)
    evidence = request.experiment(config).evidence()
    return Origin(
        recipe=request.recipe.base,
        given=sorted(request.given(config.sized_for)),
        budgets=[config.steps],
        **evidence._asdict(),
    )


def _continuation(request: Request, folder: RunFolder) -> Placement:
    """Raises `DifferentRun` unless the folder's run is the one that the request describes."""
    saved, recorded = folder.read_config(), Origin.read(folder.request)
    if saved.ranks != (size := ranks.launch().size):
        raise DifferentRun([f"number of ranks is {saved.ranks}, not {size}"])
    given = request.given(saved.sized_for)
    earlier = recorded or _inferred_origin(request, saved, given)
    if not (same_recipe := earlier.recipe == request.recipe.base):
        config = request.resolve(sized_like=saved)
    else:
        config = _with_saved_settings(request, saved, [key for key in earlier.given if key not in given])
    for key in ("env", "eval_env"):
        name, saved_name = getattr(config, key), getattr(saved, key)
        if key in earlier.checksums and without_checksum(name) == without_checksum(saved_name):
            config = config.model_copy(update={key: saved_name})  # the recorded checksums say more
    if "horizon_steps" not in given:
        config = config.model_copy(update={"horizon_steps": saved.horizon_steps})
    if differences := saved.differences(config):
        raise DifferentRun(differences)

    asks_for_budget = "steps" in given or "steps" in earlier.given or not same_recipe
    budget = config.steps if asks_for_budget else earlier.budgets[-1]
    _require_same_schedules(given, folder, saved, earlier, budget)
    # A run that `resume` has extended is not cut short by the command that started it.
    config = config.model_copy(update={"steps": max(budget, saved.steps) if budget in earlier.budgets else budget})

    experiment = request.experiment(config)
    if earlier.edited:
        raise DifferentRun(["code or data changed while it was resumed"])
    edited, behaves_differently = experiment.compare(Evidence(earlier.checksums, earlier.probe))
    if edited or behaves_differently:
        causes = [f"code or data has changed ({', '.join(edited[:_MOST_NAMED])})"] if edited else []
        way_on = "or undo the change." if behaves_differently and not earlier.may_have_drifted(edited) else ""
        raise EditedCode(causes or ["environment gave other observations or rewards"], way_on)

    # A key that is named only now, with the value that the recipe gave it, is still the recipe's.
    kept = {key for key in given if key in earlier.given or _is_free(key)}
    kept |= {key for key in (*earlier.given, *given) if key == "horizon_steps"}
    update = {"given": sorted(kept), "budgets": [*(other for other in earlier.budgets if other != budget), budget]}
    origin = earlier.model_copy(update=update if same_recipe else {"budgets": update["budgets"]})
    notes = _recipe_notes(request, folder, saved)
    if not recorded:
        origin = origin.model_copy(update=experiment.evidence()._asdict())
        if experiment.has_users_code:
            notes.append(
                f"{folder.path} has no record of your code. If you have edited that, use another {option('out')}."
            )
    return Placement(folder, config, origin, False, notes)


def _with_saved_settings(request: Request, saved: Algorithm, withdrawn: Collection[str]) -> Algorithm:
    """The saved settings, then the request's. Keys that the user no longer gives have the recipe's values."""
    try:
        config = request.resolve(continued=saved)
    except UserError:  # they do not fit these saved settings, or any
        config = request.resolve(sized_like=saved)
        raise DifferentRun(saved.differences(config) or ["settings do not fit"]) from None
    if not withdrawn:
        return config
    plain = dotted((today := request.resolve(sized_like=saved)).model_dump())
    if differences := saved.differences(today, _covered_by(withdrawn, saved, plain)):
        raise DifferentRun(differences)
    free = {key: plain[key] for key in withdrawn if key in plain and _is_free(key)}
    return validate(merge(config.model_dump(), *from_assignments(free)))


def _covered_by(given: Collection[str], saved: Algorithm, plain: Collection[str]) -> set[str]:
    """A schedule is one key as a constant, and several otherwise."""
    keys = {*dotted(saved.model_dump()), *plain} - {*_BUDGET_KEYS}
    return {key for key in keys for own in given if f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.")}


def _require_same_schedules(
    given: Collection[str], folder: RunFolder, saved: Algorithm, earlier: Origin, budget: int
) -> None:
    asked_before = budget in earlier.budgets
    same_horizon = budget == saved.horizon_steps or (asked_before and "horizon_steps" not in earlier.given)
    if saved.depends_on_horizon and "horizon_steps" not in given and not same_horizon:
        raise DifferentRun(
            [f"schedules are for {saved.horizon_steps:,} steps, not {budget:,}"],
            f"or keep those schedules with {assignment('horizon_steps', saved.horizon_steps)}",
        )
    if not asked_before and budget < min(saved.steps, steps_taken := folder.steps_saved()):
        raise DifferentRun([f"training has reached step {steps_taken:,}, beyond {budget:,}"])


def _inferred_origin(request: Request, saved: Algorithm, given: Collection[str]) -> Origin:
    """Formats 1 and 2 did not record the request. The user gave whatever differs from the recipes of their day."""
    releases = earlier_releases()
    named = saved.recipe if saved.recipe in releases.recipes else request.recipe.base
    recipe = request.recipe.base if saved.recipe == request.recipe.name.partition(".")[0] else named
    first_budget = saved.steps if "horizon_steps" in given else saved.horizon_steps
    budgets = [saved.steps, first_budget] if "steps" in given else [first_budget]
    then = dotted(saved.model_dump())
    unusual = [key for key in then if ".".join(key.split(".")[:2]) in releases.settings]
    with suppress(UserError):  # the recipe is newer, so every setting must match today's
        usual = dotted(request.resolve(sized_like=saved, released=True).model_dump())
        unusual = [key for key in unusual if usual.get(key) != then[key] and key not in _BUDGET_KEYS]
        unusual += ["steps"] if usual["steps"] != first_budget else []
    return Origin(recipe=recipe, given=sorted({*unusual, *given} - {"recipe", "description"}), budgets=budgets)


def _recipe_notes(request: Request, folder: RunFolder, saved: Algorithm) -> list[str]:
    with suppress(UserError):
        today = request.resolve(sized_like=saved)
        keys = {*dotted(saved.model_dump()), *dotted(today.model_dump())} - {*_BUDGET_KEYS, "env", "eval_env"}
        if differences := saved.differences(today, keys):
            return [
                f"The recipe has changed, and {folder.path} keeps its own settings: "
                f"{'; '.join(differences[:_MOST_NAMED])}. For a run with the new ones, use another {option('out')}."
            ]
    return []


def _is_free(key: str) -> bool:
    return key.partition(".")[0] in FREE_TO_CHANGE
