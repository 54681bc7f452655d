"""Resolving a recipe, the user's changes and an environment into the settings of a run."""

import copy
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Self

from drl.core.errors import UserError
from drl.core.spelling import option
from drl.envs import EnvFunction, EnvSource, find_env
from drl.envs.names import import_requested, module_list, module_of
from drl.envs.substitutes import find_substitute
from drl.run.config import ActorCriticConfig, ClassicConfig, Config, RolloutConfig, dotted
from drl.run.evaluation import require_playable
from drl.run.idle_settings import idle_settings
from drl.run.machine import choose_device
from drl.run.probing import Experiment
from drl.run.recipe_files import read_recipe
from drl.run.settings import Settings, family_of, merge, read_count, validate
from drl.run.user_parts import adopt_parts, locate, named_parts

_FEWEST_ENVS_FOR_TWO_GROUPS = 32


class Request:
    """A recipe and the user's changes to it. The environment is found first, since it picks the files."""

    def __init__(self, recipe: str | os.PathLike[str], changes: Sequence[Settings], imports: Collection[str]) -> None:
        recipe, changes = os.fspath(recipe), [adopt_parts(layer) for layer in changes]
        self._changes = changes
        files = read_recipe(recipe, None)
        typed, written = merge(*changes), merge(*files.built_in, *files.own)
        early = merge(written, typed)
        if (env := early.get("env")) is None:
            raise UserError(
                f"The recipe {recipe} names no environment. Add one, such as {option('env', 'CartPole-v1')}."
            )
        if "env" not in typed:
            require_permission(env, imports)
        self.source = _find_source(env, early, imports)
        if "format" in written and written.get("env") != self.source.name and not callable(env):
            raise UserError(
                f"{recipe} holds settings that were resolved for {written.get('env')}, such as its step limit. "
                f"For {self.source.name}, start from the recipe {written.get('recipe', 'dqn')}."
            )
        self.out = early.get("out")
        if not isinstance(self.out, str | os.PathLike | None):
            raise UserError(f"out must be a path, not {self.out!r}.")
        self.recipe = read_recipe(recipe, self.source.families)
        self._recipe_given, self._early = recipe, early
        self._experiments: list[Experiment] = []

    def with_seed(self, seed: int) -> Self:
        other = copy.copy(self)
        other._changes = [*self._changes, {"seed": seed}]
        return other

    @property
    def seed(self) -> int:
        with suppress(UserError):  # an earlier run may have settings that today's recipe refuses
            return self.resolve().seed
        return read_count("seed", merge(self._early, *self._changes).get("seed", 0))

    def given(self, sized_for: str) -> set[str]:
        """The keys that the user gave, directly or in files."""
        return set(dotted(_flattened(self.recipe.own, sized_for, self._changes)))

    def idle_settings(self, config: Config) -> dict[str, str]:
        given = dotted(_flattened(self.recipe.handwritten, config.sized_for, self._changes))
        return idle_settings(config, self.source.spaces, given)

    def experiment(self, config: Config) -> Experiment:
        """Made once, for all seeds."""
        if not self._experiments:
            self._experiments.append(Experiment(self.source, config))
        return self._experiments[0]

    def resolve(
        self, continued: Config | None = None, *, sized_like: Config | None = None, released: bool = False
    ) -> Config:
        """The settings of a run that is `continued` take the place of the built-in recipe.

        `sized_like` lends only its choice of [cpu] or [cuda]. With `released`, the recipe is as in formats 1 and 2.
        """
        recipe = read_recipe(self._recipe_given, self.source.families, released) if released else self.recipe
        files = [*([_kept_settings(continued)] if continued else recipe.built_in), *recipe.own]
        source, plain = self.source, merge(*files, *self._changes)
        sized_for = plain.get("sized_for") or (sized_like and sized_like.sized_for)
        if sized_for is None:
            on_cuda = choose_device(plain.get("device", "auto"), source.spaces).type == "cuda"
            sized_for = "cuda" if on_cuda else "cpu"
        settings = _flattened(files, sized_for, self._changes)
        if settings.get("steps") == "auto" and source.suggested_steps:
            settings["steps"] = source.suggested_steps

        protocol = source.protocol or "none"
        if settings.get("protocol", protocol) != protocol:
            raise UserError("The id chooses the protocol: ALE/Pong-v5 is sticky, and PongNoFrameskip-v4 is classic.")
        defaults: Settings = {"horizon_steps": settings.get("steps")}
        # Format 1 did not scale images of floats.
        scale = sized_like.features.scale if sized_like and released else source.spaces.suggested_scale()
        defaults["features"] = {"scale": scale}
        if source.suggested_gamma:
            defaults["gamma"] = source.suggested_gamma
        family = family_of(settings)
        if source.spaces.continuous and not issubclass(family, ActorCriticConfig):
            raise UserError(
                f"{settings['recipe']} needs a Discrete action space, and {source.name} has "
                f"{source.spaces.actions.space}. These take continuous actions: ppo, a2c, a3c and reinforce."
            )
        if is_deep := family is not ClassicConfig:
            # While one group is served the other emulates. With few environments the extra calls cost more.
            many_envs = read_count("num_envs", settings.get("num_envs", 1)) >= _FEWEST_ENVS_FOR_TWO_GROUPS
            defaults["envs"] = {"groups": 2 if source.protocol and sized_for == "cuda" and many_envs else 1}
        facts = {
            "env": source.name,
            "env_options": source.options,
            "protocol": protocol,
            "max_episode_steps": source.max_episode_steps,
            "sized_for": sized_for,
        }
        config = validate(merge(defaults, settings, facts, _network_and_features(settings, source, is_deep)))
        if isinstance(config, RolloutConfig) and source.protocol and not config.clip_rewards:
            # Atari's recipes leave rewards unscaled only because they are clipped.
            chosen = _flattened(files if continued else recipe.own, sized_for, self._changes)
            wanted = merge({"rollout": {"normalise_rewards": True}}, chosen)["rollout"]["normalise_rewards"]
            config = validate(merge(config.model_dump(), {"rollout": {"normalise_rewards": wanted}}))
        require_playable(config.eval.epsilon, source.spaces)
        for name in named_parts(config.model_dump()):
            locate(name)  # refuses one that only a file has asked for
        return config


def _flattened(files: Sequence[Settings], sized_for: Any, changes: Sequence[Settings]) -> Settings:
    written = merge(*(layer for file in files for layer in (file, _device_table(file, sized_for))))
    for key in ("extends", "cpu", "cuda"):
        written.pop(key, None)
    settings = merge(written, *changes)
    settings.pop("out", None)
    return settings


def _kept_settings(config: Config) -> Settings:
    """The environment's options come from the request, and the device and cores from this machine."""
    return config.model_dump(exclude={"env_options": True, "device": True, "machine": {"threads"}})


def _network_and_features(settings: Settings, source: EnvSource, is_deep: bool) -> Settings:
    """What `auto` means for this environment."""
    spaces, network, features = source.spaces, settings.get("network", "auto"), settings.get("features", {})
    if not isinstance(features, dict):
        raise UserError("features is a section. To choose the kind, write features.kind=KIND.")
    if not is_deep and spaces.kind == "image":
        raise UserError(f"Classic agents need numbered states or vectors, and {source.name} gives images. Use dqn.")
    kind = features.get("kind", "auto")
    if kind == "auto":
        one_hot = spaces.kind == "discrete" or (spaces.discrete_sizes and (network == "tabular" or not is_deep))
        kind = "one-hot" if one_hot else "raw" if is_deep else "tiles"
    if network == "auto" and is_deep:
        network = {"discrete": "linear", "vector": "mlp", "image": "cnn"}[spaces.kind]
    elif network == "auto":
        network = "tabular" if kind in ("one-hot", "boxes") else "linear"
    bounds = features.get("bounds") or (spaces.finite_bounds() if kind == "tiles" else [])
    return {"network": network, "features": {"kind": kind, "bounds": bounds}}


def saved_source(
    config: Config, env: str | os.PathLike[str] | EnvFunction | None, imports: Collection[str]
) -> EnvSource:
    """The environment that a saved file names, or one that the user names in its place.

    The saved options and step limit carry over to that one, unless it replaces them or cannot take them.
    """
    import_requested(imports)
    if env is None:
        require_permission(config.env, imports)
        return find_env(config.env, config.env_options, config.max_episode_steps, as_saved=True)
    return find_substitute(env, config.env, config.env_options, config.max_episode_steps)


def require_permission(env: Any, imports: Collection[str]) -> None:
    """Importing runs code, so a file alone can never ask for it."""
    if isinstance(env, str) and (module := module_of(env)) is not None and module not in module_list(imports):
        raise UserError(
            f"The environment {env!r} needs the module {module!r}, and a file cannot import code by itself. "
            f"If you trust it, add --import {module} (in Python, imports=[{module!r}])."
        )


def _find_source(env: Any, settings: Settings, imports: Collection[str]) -> EnvSource:
    import_requested(imports)
    options, limit = settings.get("env_options", {}), settings.get("max_episode_steps")
    if not isinstance(options, dict):
        raise UserError("env_options is a section, so write env_options.KEY=VALUE.")
    return find_env(env, options, None if limit is None else read_count("max_episode_steps", limit))


def _device_table(file: Settings, sized_for: Any) -> Settings:
    table = file.get(sized_for, {}) if sized_for in ("cpu", "cuda") else {}
    if not isinstance(table, dict):
        raise UserError(f"{sized_for} must be a section of settings for that device. Did you mean device?")
    return table
