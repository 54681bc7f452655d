"""Resolving a recipe, the user's changes and an environment into the settings of a run."""

import copy
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Self, TypeAlias

from drl.algorithms import Algorithm, devices
from drl.algorithms.base import require_fitting_batch
from drl.algorithms.registry import algorithm_of, validate
from drl.algorithms.starting_point import StartingPoint
from drl.config.overrides import Settings, from_assignments, merge, read_count, read_flag
from drl.config.plugins import PART_NAME, adopt_parts, locate, named_parts
from drl.config.schema import dotted
from drl.config.sections import asks_for_memory
from drl.core.errors import UserError
from drl.core.spelling import option
from drl.envs import EnvSource, find_env
from drl.envs.names import FUNCTION_PREFIX, import_requested, module_of, require_permission
from drl.envs.substitutes import find_substitute
from drl.experiments.fine_tuning import name_of_start, read_start
from drl.experiments.idle_settings import idle_settings
from drl.experiments.probing import Experiment
from drl.experiments.recipe_chain import Recipe, read_recipe, with_defaults
from drl.policies.evaluation import require_playable
from drl.policies.sources import eval_env_source
from drl.runtime import ranks

RecipeName: TypeAlias = str | os.PathLike[str] | type[Algorithm]


class Request:
    """A recipe and the user's changes to it. The environment is found first, since it picks the files."""

    def __init__(self, recipe: RecipeName, changes: Sequence[Settings], imports: Collection[str]) -> None:
        import_requested(imports)
        if not isinstance(recipe, str | os.PathLike | type):
            raise UserError(
                f"A recipe is a name, a TOML file or an algorithm's class, and not a {type(recipe).__name__} object. "
                "Give settings as keywords. To repeat a run, give its config.toml."
            )
        is_algorithm = isinstance(recipe, type) or PART_NAME.fullmatch(os.fspath(recipe))
        changes = [adopt_parts(layer) for layer in [*([{"algorithm": recipe}] if is_algorithm else []), *changes]]
        self._changes = changes
        self._recipe_given = algorithm_of(changes[0]).base_recipe if is_algorithm else os.fspath(recipe)  # type: ignore[arg-type]
        files = read_recipe(self._recipe_given, None)
        self._algorithm = merge(*files.built_in, *files.own, *changes).get("algorithm")
        files = with_defaults(files, self._algorithm)
        typed, written = merge(*changes), merge(*files.built_in, *files.own)
        early = merge(written, typed)
        if (env := early.get("env")) is None:
            name = changes[0]["algorithm"] if is_algorithm else recipe
            raise UserError(f"The recipe {name} names no environment. Add one, such as {option('env', 'CartPole-v1')}.")
        if "ranks" in (typed if "format" in written else early):
            raise UserError("ranks is set by starting that many processes: torchrun --nproc-per-node N -m drl train.")
        if "env" not in typed:
            require_permission(env, imports)
        self.source = _find_source(env, early)
        if "format" in written and written.get("env") != self.source.name and not callable(env):
            raise UserError(
                f"{recipe} holds settings that were resolved for {written.get('env')}, such as its step limit. "
                f"For {self.source.name}, start from the recipe {written.get('recipe', 'dqn')}."
            )
        if "eval_env" not in typed:
            require_permission(early.get("eval_env"), imports)
        self._eval_facts = _eval_env_facts(early, self.source)
        self.eval_function = None if isinstance(early.get("eval_env", ""), str | os.PathLike) else early["eval_env"]
        self.out = early.get("out")
        if not isinstance(self.out, str | os.PathLike | None):
            raise UserError(f"out must be a path, not {self.out!r}.")
        self._early = early
        self._init_from = "" if early.get("init_from", "") == "" else name_of_start(early["init_from"])
        self.start: StartingPoint | None = None
        with suppress(UserError):  # a run that has started no longer needs the file
            self.start = read_start(early["init_from"]) if self._init_from else None
        recorded = "init_from" not in typed and written.get("init_checksum")
        if recorded and self.start and self.start.checksum != recorded:
            raise UserError(
                f"{self._init_from} no longer holds the weights that {recipe} records. To repeat that run, give its "
                f"initial.safetensors as {option('init_from')}."
            )
        self.recipe = self._read_recipe()
        self._experiments: list[Experiment] = []

    def _read_recipe(self, released: bool = False) -> Recipe:
        recipe = read_recipe(self._recipe_given, self._source_for(self._early, released).families, released)
        if self._init_from:
            # A run's config.toml is then a recipe like ours: its exploration was not chosen for a trained policy.
            saved = [file for file in recipe.own if "format" in file and file.get("init_from", "") != self._init_from]
            own = [file for file in recipe.own if file not in saved]
            recipe = recipe._replace(built_in=[*recipe.built_in, *saved], own=own)
        return with_defaults(recipe, self._algorithm)

    def _source_for(self, settings: Settings, is_old: bool) -> EnvSource:
        """Read as `features.flatten` says. Formats 1 and 2 flattened every Dict and Tuple."""
        flatten = dotted(settings).get("features.flatten", is_old or None)
        spaces = self.source.spaces.read_as(flatten=None if flatten is None else read_flag("features.flatten", flatten))
        return self.source.with_spaces(spaces)

    def with_seed(self, seed: int) -> Self:
        other = copy.copy(self)
        other._changes = [*self._changes, {"seed": seed}]
        return other

    @property
    def seed(self) -> int:
        with suppress(UserError):  # an earlier run may have settings that today's recipe refuses
            return self.resolve().seed
        return read_count("seed", merge(self._early, *self._changes).get("seed", 0))

    @property
    def lacks_start(self) -> bool:
        """Whether `init_from` names a policy that cannot be read."""
        return bool(self._init_from) and self.start is None

    def given(self, sized_for: str) -> set[str]:
        """The keys that the user gave, directly or in files."""
        return set(dotted(_flattened(self.recipe.own, sized_for, self._changes)))

    def idle_settings(self, config: Algorithm) -> dict[str, str]:
        """A file's value that only repeats the built-in recipe's is not counted, so a copy of a recipe works."""
        recipes = [self.recipe.built_in]
        if self.recipe.handwritten:
            with suppress(UserError):  # there may be no recipe of that name for this environment
                recipes.append(read_recipe(config.algorithm, self.source.families).built_in)
        usual = [dotted(_flattened(files, config.sized_for, ())) for files in recipes]
        written = dotted(_flattened(self.recipe.handwritten, config.sized_for, ()))
        given = {key for key, value in written.items() if all(value != each.get(key) for each in usual)}
        return idle_settings(config, config.read_spaces(self.source.spaces), given | set(dotted(merge(*self._changes))))

    def experiment(self, config: Algorithm) -> Experiment:
        """Made once, for all seeds."""
        if not self._experiments:
            permitted = list(filter(None, [module_of(config.eval_env)]))  # typed, or else checked already
            eval_source = eval_env_source(config, self.eval_function, permitted)
            self._experiments.append(Experiment(self.source, config, eval_source))
        return self._experiments[0]

    def source_for(self, config: Algorithm) -> EnvSource:
        """The environment of a rank that follows rank 0, which has resolved its own request to `config`."""
        names = {"env": config.env, "eval_env": config.eval_env}  # a function's has a checksum, which may vary
        names = {key: name for key, name in names.items() if name.startswith(FUNCTION_PREFIX)}
        if differences := config.differences(self.resolve(continued=config).model_copy(update=names)):
            raise UserError(
                f"All ranks train one run, and must ask for the same. On rank 0, {differences[0]}. "
                "For a run in each process, use drl sweep."
            )
        return self.source

    def resolve(
        self, continued: Algorithm | None = None, *, sized_like: Algorithm | None = None, released: bool = False
    ) -> Algorithm:
        """The settings of a run that is `continued` take the place of the built-in recipe.

        `sized_like` lends only its choice of [cpu] or [cuda]. With `released`, the recipe is as in formats 1 and 2.
        """
        recipe = self._read_recipe(released) if released else self.recipe
        if self.lacks_start and not (continued and continued.init_from == self._init_from):
            self.start = read_start(self._early["init_from"])  # says what is wrong with it
        if continued:
            return self._resolve([_kept_settings(continued)], recipe.own, sized_like, released, continued=True)
        return self._resolve(recipe.built_in, recipe.own, sized_like, released)

    def _resolve(
        self,
        built_in: list[Settings],
        own: list[Settings],
        sized_like: Algorithm | None,
        released: bool,
        continued: bool = False,
    ) -> Algorithm:
        files = [*built_in, *own]
        source, plain = self.source, merge(*files, *self._changes)
        sized_for = plain.get("sized_for") or (sized_like and sized_like.sized_for)
        if sized_for is None:
            on_cuda = devices.choose_device(plain.get("device", "auto"), source.spaces).type == "cuda"
            sized_for = "cuda" if on_cuda else "cpu"
        chosen = _flattened(files if continued else own, sized_for, self._changes)

        batch_size = 0 if continued else source.batch_size * ranks.launch().size

        def with_defaults_changed(changes: Settings) -> Algorithm:
            asked = merge(*built_in, *from_assignments(changes), *own, *self._changes)
            memory = [{"model": {"recurrent": asked["model"]["recurrent"]}}] if asks_for_memory(asked) else []
            usual = dotted(_flattened(built_in, sized_for, memory))
            sizes = algorithm_of(plain).settings_for_batch(usual, batch_size) if batch_size else {}
            settings = _flattened([*built_in, *from_assignments(sizes | changes), *own], sized_for, self._changes)
            return self._validated(settings, chosen, sized_for, sized_like if released else None)

        if continued or not self.start:
            return with_defaults_changed({})
        recipes = dotted(_flattened(built_in, sized_for, ()))
        inherited = algorithm_of(plain).inherited_settings(self.start, source, recipes, dotted(chosen))
        config = with_defaults_changed(inherited)
        if (fit := config.fit(self.start, config.read_spaces(source.spaces))).keeps_policy:
            return with_defaults_changed(inherited | config.settings_for_loaded_policy(fit.same_task))
        return config

    def _validated(self, settings: Settings, chosen: Settings, sized_for: Any, old_run: Algorithm | None) -> Algorithm:
        is_old = old_run is not None or "format" in settings  # what a run's own file leaves out did not exist then
        source = self._source_for(settings, is_old)
        if settings.get("steps") == "auto" and source.suggested_steps:
            settings["steps"] = source.suggested_steps

        protocol = source.protocol or "none"
        if settings.get("protocol", protocol) != protocol:
            raise UserError("The id chooses the protocol: ALE/Pong-v5 is sticky, and PongNoFrameskip-v4 is classic.")
        defaults: Settings = {"horizon_steps": settings.get("steps"), "network": "auto"}
        # Format 1 did not scale images of floats.
        scale = old_run.features.scale if old_run else source.spaces.suggested_scale()
        codes = not is_old and any(image.may_hold_codes for image in source.spaces.images)
        defaults["features"] = {"kind": "auto", "scale": scale, "flatten": source.spaces.flatten, "codes": codes}
        if source.suggested_gamma:
            defaults["gamma"] = source.suggested_gamma
        facts = {
            "env": source.name,
            "env_options": source.options,
            "protocol": protocol,
            "max_episode_steps": source.max_episode_steps,
            "sized_for": sized_for,
            "ranks": ranks.launch().size,
            **self._eval_facts,
        }
        if self.start:
            facts |= {"init_from": self._init_from, "init_checksum": self.start.checksum}
        elif not settings.get("init_from"):
            facts["init_checksum"] = ""
        config = validate(algorithm_of(settings).resolve(merge(defaults, settings, facts), source, chosen))
        require_fitting_batch(config, source)
        require_playable(config.eval.epsilon, source.spaces)
        for name in named_parts(config.model_dump()):
            locate(name)  # refuses one that only a file has asked for
        return config


def _flattened(files: Sequence[Settings], sized_for: Any, changes: Sequence[Settings]) -> Settings:
    """Each file is followed by its `[recurrent]` table, if the network has a memory, and by its device's."""
    remembers = asks_for_memory(merge(*files, *changes))
    layers = ((file, _recurrent_table(file, remembers), _device_table(file, sized_for)) for file in files)
    written = merge(*chain.from_iterable(layers))
    for key in ("extends", "recurrent", "cpu", "cuda"):
        written.pop(key, None)
    settings = merge(written, *changes)
    settings.pop("out", None)
    return settings


def _kept_settings(config: Algorithm) -> Settings:
    """The environment's options come from the request, and the device and cores from this machine."""
    return config.model_dump(
        exclude={"env_options": True, "eval_env_options": True, "device": True, "machine": {"threads"}}
    )


def _find_source(env: Any, settings: Settings) -> EnvSource:
    options, limit = settings.get("env_options", {}), settings.get("max_episode_steps")
    if not isinstance(options, dict):
        raise UserError("env_options is a section, so write env_options.KEY=VALUE.")
    return find_env(env, options, None if limit is None else read_count("max_episode_steps", limit))


def _eval_env_facts(settings: Settings, source: EnvSource) -> Settings:
    """Its name and all of its options, a maze's layout among them, so that the run never needs the file again."""
    env, options = settings.get("eval_env", ""), settings.get("eval_env_options", {})
    if not isinstance(options, dict):
        raise UserError("eval_env_options is a section, so write eval_env_options.KEY=VALUE.")
    if env == "" and not options:
        return {"eval_env": ""}
    try:
        env = settings["env"] if env == "" else env
        found = find_substitute(env, source.name, source.options, source.max_episode_steps, options)
    except UserError as error:
        raise UserError(f"eval_env: {error}") from error
    return {"eval_env": found.name, "eval_env_options": found.options}


def _recurrent_table(file: Settings, remembers: bool) -> Settings:
    if not isinstance(table := file.get("recurrent", {}), dict):
        raise UserError(
            "recurrent must be a section of settings for networks with a memory. Did you mean model.recurrent?"
        )
    return table if remembers else {}


def _device_table(file: Settings, sized_for: Any) -> Settings:
    table = file.get(sized_for, {}) if sized_for in ("cpu", "cuda") else {}
    if not isinstance(table, dict):
        raise UserError(f"{sized_for} must be a section of settings for that device. Did you mean device?")
    return table
