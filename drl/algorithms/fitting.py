"""Which of a starting point's weights fit a new network, converted so that they give the outputs that they gave."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from drl import nets
from drl.algorithms.starting_point import StartingPoint
from drl.config.overrides import Settings
from drl.core.errors import UserError
from drl.core.records import State
from drl.envs import Spaces

_VALUE_LAYERS = ("head.", "critic.")
_REWARD_STATISTICS = ("unit", "log_temperature", "reward_sums.", "returns.support", "returns.edges")
_POLICY_LAYERS = ("encoder.", "recurrent.", "returns.", "head.", "actor.", "log_std")
_FROZEN_COUNT = 1e12  # a normaliser that has seen so many numbers no longer moves


@dataclass(frozen=True)
class Fit:
    """What a new run takes from its starting point."""

    weights: State  # by their names in the new network
    keeps_policy: bool  # every layer that chooses the action is loaded
    keeps_values: bool  # the layer that gives values is loaded
    has_unit: bool  # DQN measured the unit that those values are in
    same_task: bool
    left_out: dict[str, str]  # the starting point's layers, with the reasons
    fresh: list[str]  # the new network's layers that get nothing

    def load_into(self, network: torch.nn.Module) -> None:
        if not next(network.parameters()).is_meta:  # meta tensors have no data
            network.load_state_dict(self.weights, strict=False)

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for layer, reason in self.left_out.items():
            by_reason[reason].append(layer)
        left_out = "; ".join(f"{', '.join(layers)} ({reason})" for reason, layers in by_reason.items())
        sentences = [f"It left out {left_out}." if left_out else "It took every weight."]
        return " ".join(sentences + [f"These start afresh: {', '.join(self.fresh)}."] * bool(self.fresh))


def fit_weights(
    start: StartingPoint, settings: Settings, spaces: Spaces, build: Callable[[Spaces], nets.PolicyNetwork]
) -> Fit:
    """`build` makes the network that `settings` describe. Only the names and shapes of its tensors are read."""
    network = build(spaces)
    wanted, saved = network.state_dict(), dict(start.weights)
    if not _under(saved, "critic_encoder."):  # a critic with an encoder of its own starts from the same features
        copies = {f"critic_{name}": saved[name] for name in _under(saved, "encoder.", "recurrent.")}
        saved |= {name: value for name, value in copies.items() if name in wanted}

    reasons = _misfits(saved, wanted)
    if head_of(start.settings) != head_of(settings):
        reasons |= dict.fromkeys(_under(saved, "head."), "another kind of head")
    if len({one.get("model", {}).get("recurrent", "none") for one in (start.settings, settings)}) > 1:
        reasons |= dict.fromkeys(_under(saved, "actor.", *_VALUE_LAYERS), "for another model.recurrent")
    if not start.has_actions_of(settings, spaces):
        # Whatever changes shape with the number of actions is tied to their meaning, in a user's network too.
        tied = _misfits(wanted, build(_with_one_more_action(spaces)).state_dict())
        reasons |= {name: "for other actions" for name in saved if name in tied}
    if start.is_of_another_kind(settings):
        reasons |= dict.fromkeys(_under(saved, "critic.", *_REWARD_STATISTICS), "for other rewards")
    values = [name for name in _under(wanted, *_VALUE_LAYERS) if not name.endswith("_std")]
    keeps_values = bool(values) and all(name in saved and name not in reasons for name in values)
    if values and not keeps_values:
        reasons |= dict.fromkeys(_under(saved, *_REWARD_STATISTICS), "to be measured again")

    taken = {name: value for name, value in saved.items() if name not in reasons}
    parameters = dict(network.named_parameters())
    if any(name not in taken for name in parameters) and not any(
        parameters[name].ndim > 1 for name in parameters.keys() & taken.keys()
    ):
        raise UserError(
            f"Nothing in init_from fits this run. {start.name} has a {start.settings['network']} network for "
            f"{start.spaces}, from {start.settings['algorithm']} on {start.settings['env']}. This run has a "
            f"{settings['network']} network for {spaces}. " + _first_misfit(reasons)
        )

    same_task, converted = start.has_task_of(settings), []
    if keeps_values and isinstance(network, nets.QNetwork | nets.ActorCriticNetwork):
        taken |= _values_in_new_units(start, taken, wanted, same_task)
        converted += _under(saved, "unit", "reward_sums.")
    if folded := _with_normaliser_folded_in(start, taken, wanted):
        taken |= folded
        converted += _under(saved, "observations.")
    fresh = [name for name in parameters if name not in taken]
    # Our networks never read a layer that a user has attached for an auxiliary loss. A subclass may.
    is_ours = type(network) in (nets.QNetwork, nets.ActorCriticNetwork, nets.TwinCriticNetwork)
    acting = _under(parameters, *_POLICY_LAYERS) if is_ours else [n for n in parameters if not n.startswith("critic")]
    return Fit(
        weights=taken,
        keeps_policy=all(name in taken or name.endswith(("weight_std", "bias_std")) for name in acting),
        keeps_values=keeps_values,
        has_unit=keeps_values and "unit" in saved,
        same_task=same_task,
        left_out={_layer(name): reasons[name] for name in start.weights if name in reasons and name not in converted},
        fresh=list(dict.fromkeys(map(_layer, fresh))),
    )


def head_of(settings: Settings) -> tuple[Any, ...]:
    """What gives a Q-network's last layer its meaning. Two heads that differ here may still have one shape."""
    dqn = settings.get("dqn", {})
    has_bins = dqn.get("head") in ("categorical", "histogram")
    atoms = (dqn["value_range"], dqn["normalise_rewards"]) if has_bins else ()
    return dqn.get("head", "scalar"), settings.get("model", {}).get("dueling", False), *atoms


def _under(weights: State, *prefixes: str) -> list[str]:
    """A prefix that does not end in a dot is a whole name."""
    starts = tuple(prefix for prefix in prefixes if prefix.endswith("."))
    return [name for name in weights if name in prefixes or name.startswith(starts)]


def _layer(name: str) -> str:
    layer, _, own = name.rpartition(".")
    return layer if layer and own in ("weight", "bias", "mean", "variance", "count") else name


def _misfits(saved: State, wanted: State) -> dict[str, str]:
    """A bias goes only with its weight, and a normaliser's count with its mean."""
    reasons = {}
    for name, value in saved.items():
        layer = name.rpartition(".")[0]
        if name not in wanted:
            reasons[name] = "no such layer here"
            continue
        for other in (name, f"{layer}.weight", f"{layer}.mean") if torch.is_tensor(value) else ():
            if other in saved and other in wanted and saved[other].shape != wanted[other].shape:
                reasons[name] = f"shape {list(saved[other].shape)}, not {list(wanted[other].shape)}"
    return reasons


def _first_misfit(reasons: dict[str, str]) -> str:
    return next((f"For example, {_layer(name)} does not fit: {reason}." for name, reason in reasons.items()), "")


def _with_one_more_action(spaces: Spaces) -> Spaces:
    return spaces.with_actions(spaces.actions.with_one_more())


def _values_in_new_units(start: StartingPoint, taken: State, wanted: State, same_task: bool) -> State:
    """Values may be in DQN's `unit`, in the size of `reward_sums`, or in the environment's own units."""
    saved, changed = start.weights, {}
    if "reward_sums.mean" in saved:
        unit = torch.addcmul(saved["reward_sums.variance"], saved["reward_sums.mean"], saved["reward_sums.mean"]).sqrt()
    else:
        unit = saved.get("unit", torch.ones(()))
    if "unit" in wanted:
        changed["unit"] = unit
    elif "reward_sums.mean" not in wanted:
        changed = {name: taken[name] * unit for name in _under(taken, *_VALUE_LAYERS)}
    elif "reward_sums.mean" not in saved and same_task:  # a new measurement would multiply every value
        changed = {"reward_sums.variance": unit.square(), "reward_sums.count": torch.tensor(_FROZEN_COUNT)}
    return changed


def _with_normaliser_folded_in(start: StartingPoint, taken: State, wanted: State) -> State:
    """First layers that were trained on standardised observations, for a network that takes them raw."""
    saved, folded = start.weights, dict[str, Any]()
    if "observations.mean" in saved and "observations.mean" not in wanted:
        mean, variance = saved["observations.mean"], saved["observations.variance"]
        scales = (variance + 1e-8).rsqrt() * (variance > 0)  # a number that never varied was read as 0
        if start.spaces.images:  # the vector has a layer of its own, whose first inputs are the measurements
            first = "inputs.vector.layers.0"
        elif start.settings["network"] == "mlp":
            first = "layers.0"
        else:
            return folded
        for layer in (f"{name}.{first}" for name in ("encoder", "critic_encoder") if f"{name}.{first}.weight" in taken):
            folded[f"{layer}.weight"] = weight = taken[f"{layer}.weight"].clone()
            measured = weight[:, : len(mean)].mul_(scales)
            folded[f"{layer}.bias"] = taken[f"{layer}.bias"] - measured @ mean * start.settings["features"]["scale"]
    return folded
