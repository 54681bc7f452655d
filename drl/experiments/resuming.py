"""What `drl resume` checks, and what it tells the user."""

from collections.abc import Collection

from drl.algorithms import Algorithm
from drl.config.schema import FREE_TO_CHANGE
from drl.core.errors import UserError
from drl.core.spelling import option
from drl.envs import EnvSource
from drl.envs.names import without_checksum
from drl.experiments.origin import Origin
from drl.experiments.probing import Evidence, Experiment
from drl.policies.policy import Policy
from drl.runtime import ranks
from drl.storage.folder import RunFolder, command_for
from drl.storage.trees import read_tree

_NEW_RUN = "To change that, train a new run."


def require_same_ranks(folder: RunFolder, saved: Algorithm) -> None:
    """Each rank's environments and replay are part of the state, and cannot be dealt out again."""
    if saved.ranks != (size := ranks.launch().size):
        raise UserError(
            f"{folder.path} was trained on {saved.ranks} {'rank' if saved.ranks == 1 else 'ranks'}, and cannot "
            f"continue on {size}. Start a new run from its weights, in another folder, with "
            f"{option('init_from', str(folder.path))}. Or continue with: {command_for('resume', folder.path, saved)}"
        )


def require_same_task(folder: RunFolder, saved: Algorithm, config: Algorithm, experiment: Experiment) -> None:
    """Or the run's files would name one environment, and its score would come from another."""
    sources = ("env", saved.env, experiment.source), ("eval_env", saved.eval_env, experiment.eval_source)
    differences = [
        f"{key} is {name or 'none'}, not {source.name}"
        for key, name, source in sources
        if source and len({without_checksum(each).rpartition(":")[2] for each in (name, source.name)}) > 1
    ] or saved.differences(config)
    if differences:
        raise UserError(f"{folder.path} holds a different run: its {'; '.join(differences[:3])}. {_NEW_RUN}")


def resumed_origin(
    folder: RunFolder, saved: Algorithm, source: EnvSource, experiment: Experiment, changed_keys: Collection[str]
) -> tuple[Origin | None, list[str]]:
    """A run goes on with edited code, so that a fault can be mended, unless the edit has changed the task.

    Returns its record of the request, and notes for the user.
    """
    if (origin := Origin.read(folder.request)) is None:
        renamed = source.name.rpartition(":")[2] != saved.env.rpartition(":")[2]
        return None, [f"The run was trained on {saved.env}, and this function gives {source.name}."] * renamed
    if not folder.has_policy():  # it starts afresh, so its earlier code has left no trace
        return origin.model_copy(update=experiment.evidence()._asdict()), []
    edited, behaves_differently = experiment.compare(Evidence(origin.checksums, origin.probe))
    if behaves_differently and not origin.may_have_drifted(edited):
        raise UserError(
            f"{folder.path} holds a different run: its environment gave other observations or rewards. {_NEW_RUN}"
        )
    if behaves_differently:
        edited = ["the environment's observations or rewards", *edited]
    if edited and folder.policy.exists():
        Policy.from_tree(read_tree(folder.policy, "policy"))  # refuses a network that the weights no longer fit
    free = {key for key in changed_keys if key.partition(".")[0] in FREE_TO_CHANGE and key != "steps"}
    origin = origin.model_copy(
        update={"given": sorted({*origin.given, *free}), "edited": origin.edited or bool(edited)}
    )
    note = f"Code or data has changed since {folder.path} began ({', '.join(edited[:3])}). It goes on with the change."
    return origin, [note] if edited else []
