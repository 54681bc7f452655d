"""Which algorithm some settings are for, and checking them against it."""

import difflib
import json
import tomllib
from contextlib import suppress
from typing import NoReturn

import tomli_w
from pydantic import ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from drl.algorithms.actor_critic import A3CAlgorithm, ActorCriticAlgorithm, ReinforceAlgorithm
from drl.algorithms.base import Algorithm, Resources
from drl.algorithms.classic import algorithm as classic
from drl.algorithms.dqn import DQNAlgorithm
from drl.algorithms.drq import DrQAlgorithm
from drl.algorithms.pqn import PQNAlgorithm
from drl.algorithms.twin_critics import SACAlgorithm, TD3Algorithm
from drl.config.overrides import Settings, explain_value, key_of
from drl.config.plugins import OPTION_TABLES, PART_NAME, locate
from drl.config.schema import dotted
from drl.config.types import Piecewise, Ramp, Section
from drl.core.errors import UserError
from drl.envs import Spaces

BUILT_IN: dict[str, type[Algorithm]] = {
    "dqn": DQNAlgorithm,
    "drq": DrQAlgorithm,
    "pqn": PQNAlgorithm,
    "sac": SACAlgorithm,
    "td3": TD3Algorithm,
    "reinforce": ReinforceAlgorithm,
    "a2c": ActorCriticAlgorithm,
    "ppo": ActorCriticAlgorithm,
    "a3c": A3CAlgorithm,
    "q-learning": classic.QLearningAlgorithm,
    "sarsa": classic.SarsaAlgorithm,
    "expected-sarsa": classic.ExpectedSarsaAlgorithm,
    "monte-carlo": classic.MonteCarloAlgorithm,
    "td-prediction": classic.TDPrediction,
    "mc-prediction": classic.MonteCarloPrediction,
}
# For what other libraries call a setting, where the spelling would lead elsewhere.
_OUR_NAMES = {
    "lr": "learning_rate", "alpha": "step_size", "lambda": "trace_decay", "gae_lambda": "trace_decay",
    "total_timesteps": "steps", "n_envs": "num_envs", "buffer_size": "capacity", "learning_starts": "warmup_steps",
    "ent_coef": "entropy_weight", "vf_coef": "value_weight", "net_arch": "hidden", "lstm_hidden_size": "recurrent_size",
    "tau": "target_mix", "train_freq": "update_every_steps", "gradient_steps": "update_every_steps",
    "policy_delay": "actor_every_updates", "target_entropy": "entropy_per_dimension", "action_noise": "explore_std",
}  # fmt: skip


class UnloadedAlgorithm(Algorithm):
    """The saved settings of a user's algorithm, without its code. They can be compared and reported, but not run."""

    model_config = ConfigDict(extra="allow")
    spans_ranks = can_sample = can_remember = True

    def build_network(self, spaces: Spaces, bfloat16: bool = False) -> NoReturn:
        raise NotImplementedError

    def build_trainer(self, resources: Resources) -> NoReturn:
        raise NotImplementedError


def algorithm_of(settings: Settings) -> type[Algorithm]:
    name = settings.get("algorithm", "dqn")
    if isinstance(name, str) and name in BUILT_IN:
        return BUILT_IN[name]
    if not _is_users(name):
        raise UserError(
            f"algorithm cannot be {name!r:.100}: it should be one of {', '.join(BUILT_IN)}, or your own as module:Name."
        )
    if not (isinstance(found := locate(name), type) and issubclass(found, Algorithm)):
        raise UserError(
            f"The algorithm {name} must be a subclass of drl.algorithms.Algorithm, such as DQNAlgorithm. "
            "An agent of your own is returned by that subclass's build_agent."
        )
    if found.__abstractmethods__:
        raise UserError(f"The algorithm {name} must define {' and '.join(sorted(found.__abstractmethods__))}.")
    if found.__init__ is not Algorithm.__init__:
        raise UserError(
            f"The algorithm {name} cannot have an __init__. Declare each setting, as in noise: float = 0.1."
        )
    if hidden := sorted(found.model_fields.keys() & {*Algorithm.__class_vars__, "section"}):
        raise UserError(f"In {name}, a type annotation makes {hidden[0]} a setting. Remove it, or use ClassVar.")
    return found


def _is_users(name: object) -> bool:
    return isinstance(name, str) and PART_NAME.fullmatch(name) is not None


def validate(settings: Settings) -> Algorithm:
    """The algorithm that they name, with these settings."""
    return _validate_as(algorithm_of(settings), settings)


def validate_saved(settings: Settings) -> Algorithm:
    """Also reads those of a user's algorithm that has not been imported, or has other settings by now."""
    if not _is_users(settings.get("algorithm")):
        return validate(settings)
    with suppress(UserError):
        return validate(settings)
    return _validate_as(UnloadedAlgorithm, settings)


def _as_saved(name: str, options: object) -> object:
    """As they will come back from a file, so that a run equals itself: a tuple returns as a list."""
    try:
        tomli_w.dumps({name: (options := json.loads(json.dumps(options)))})
    except TypeError as error:
        env = name.removesuffix("_options")
        raise UserError(f"{name} must be numbers, text or lists: {error}. Use a function as {env}.") from None
    return options


def _validate_as(algorithm: type[Algorithm], settings: Settings) -> Algorithm:
    tables = {name: _as_saved(name, settings.get(name, {})) for name in OPTION_TABLES}
    try:
        config = algorithm.model_validate(settings | tables)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing. The spelling is the cause, so it goes first.
        first = min(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        raise UserError(_explain(first, algorithm, settings.get("algorithm", "dqn"))) from None
    if _is_users(config.algorithm):
        _require_saveable(config)
    return config


def _require_saveable(config: Algorithm) -> None:
    """A setting that is None is left out of config.toml, so it must come back as its default."""
    try:
        again = dotted(config.model_validate(tomllib.loads(config.to_toml())).model_dump())
    except (TypeError, ValidationError) as error:
        raise UserError(
            f"The settings of {config.algorithm} must be numbers, text, flags, lists or sections, since they are "
            f"saved as TOML: {error}."
        ) from None
    for key, value in dotted(config.model_dump()).items():
        if value is None and again.get(key) is not None:
            raise UserError(f"{key} can be None only if that is its default, since settings are saved as TOML.")


def _explain(error: ErrorDetails, algorithm: type[Algorithm], name: str) -> str:
    if error["type"] != "extra_forbidden":
        return explain_value(error)
    key = key_of(error)
    if "<piecewise>" in error["loc"]:
        return f"{key} does not apply to a piecewise schedule. Set its points, or a start and an end."
    if key in ("out", "extends") or any(key in other.model_fields for other in BUILT_IN.values()):
        is_section = _is_users(name) and isinstance(error["input"], dict) and algorithm.base_recipe
        advice = f" Its class takes the settings of {algorithm.base_recipe}." if is_section else ""
        return f"{key} does not apply here, to {name}.{advice}"
    return f"There is no setting {key!r}. Did you mean {_nearest_key(key, algorithm)}?"


def known_keys(algorithm: type[Algorithm]) -> list[str]:
    keys = ["extends", "out"]
    for name, field in algorithm.model_fields.items():
        section = field.annotation
        is_section = isinstance(section, type) and issubclass(section, Section)
        keys += [f"{name}.{key}" for key in section.model_fields] if is_section and section else [name]
    return keys


def _nearest_key(key: str, algorithm: type[Algorithm]) -> str:
    keys = [*known_keys(algorithm), *algorithm.model_fields]
    scheduled = (".epsilon", ".learning_rate", ".step_size", ".importance_exponent", ".entropy_weight")
    schedules = [known for known in keys if known.endswith(scheduled)]
    keys += [f"{schedule}.{field}" for schedule in schedules for field in Ramp.model_fields | Piecewise.model_fields]
    key = key.replace("-", "_").lower()
    keys.append("callback")
    key = _OUR_NAMES.get(key.rpartition(".")[2], key)

    def likeness(known: str) -> tuple[float, float]:
        """The right name in the wrong section is as common as a slip in the name."""
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        name = difflib.SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return max(whole, name), whole

    return max(keys, key=likeness)
