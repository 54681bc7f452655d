"""A Gymnasium vector environment, as a source of environments."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from drl.core.errors import UserError
from drl.envs import names
from drl.envs.actions import MultiActions, suited_to_mask
from drl.envs.batches.batch import Batch
from drl.envs.batches.opening import Lender, Opener
from drl.envs.batches.reading import MaskReader
from drl.envs.batches.stepping import BatchVector, lanes_of
from drl.envs.gym import Env
from drl.envs.gym_source import DEFAULT_MAX_EPISODE_STEPS, action_names, limited
from drl.envs.source import EnvSource, shortened
from drl.envs.spaces import Spaces, has_mask_key
from drl.envs.vector import VectorEnv
from drl.envs.wrappers.conventions import conventional
from drl.envs.wrappers.layers import has_plain_resets, is_users, layers
from drl.envs.wrappers.normalisers import refuse_known_normalisers, refuse_normalisers
from drl.envs.wrappers.own_generators import OwnGenerators


class BatchSource(EnvSource):
    """Every batch that it makes has the vector environment's own size."""

    def __init__(self, opener: Opener | Lender, limit: int | None) -> None:
        self._opener, self.options = opener, {}
        with self._inspected() as (batch, inner):
            first_traits = _traits(batch, inner)
        with self._inspected() as (batch, inner):
            vector, core = batch.vector, inner[-1]
            for space in ("single_observation_space", "single_action_space"):
                if not hasattr(vector, space):
                    raise UserError(f"{batch.name} has no {space}. Set self.{space} in __init__.")
            self.name = names.function_name(core, first_traits & _traits(batch, inner))
            self.spaces = Spaces(vector.single_observation_space, vector.single_action_space)
            self.batch_size, self.lanes = batch.size, lanes_of(batch.mode)
            self.frames_per_second = vector.metadata.get("render_fps") or 30
            self._renders = vector.render_mode == "rgb_array"
            cores = batch.members or inner[len(batch.layers) :][:1] or [core]
            self.has_plain_resets = all(map(has_plain_resets, cores)) and not any(map(is_users, batch.layers))
            self.own_limit = _own_limit(batch)
            self.max_episode_steps = limit or self.own_limit or DEFAULT_MAX_EPISODE_STEPS
            self._read_opening_mask(batch, inner)
            self.action_names = action_names(core, self.spaces)

    @contextmanager
    def _inspected(self) -> Iterator[tuple[Batch, list[Any]]]:
        """With its layers, and those of its first member. One that is in another process is made here too."""
        with ExitStack() as opened:
            batch = opened.enter_context(closing(self._opener.open()))
            members = batch.members[:1]
            if batch.has_members and not members:
                members = [opened.enter_context(closing(batch.core.env_fns[0]()))]
            yield batch, [*batch.layers, *(layer for env in members for layer in layers(env))]

    def _read_opening_mask(self, batch: Batch, inner: list[Any]) -> None:
        from drl.runtime.generators import seeded_globals  # it needs PyTorch, which `drl list` does not wait for

        actions = self.spaces.actions
        hides_mask = not self.spaces.observes_mask and any(
            has_mask_key(getattr(layer, "single_observation_space", None) or layer.observation_space)
            for layer in inner[1:]
        )
        if not (isinstance(actions, MultiActions) or (hides_mask and actions.takes_masks)):
            return
        masks = None
        with suppress(Exception), seeded_globals(np.random.default_rng(0)):  # training reports an environment's errors
            masks = MaskReader(batch).given(*batch.reset(seed=0), np.zeros(batch.size, bool))  # type: ignore[call-arg]
        if masks is None and hides_mask:
            raise UserError(
                f'A wrapper hides the "action_mask" in the observations of {self.name}, so it would be ignored. '
                'Remove that wrapper: drl reads Dict observations. Or give the mask in info["action_mask"] too.'
            )
        if masks is not None and isinstance(actions, MultiActions):
            self.spaces = self.spaces.with_actions(suited_to_mask(actions, masks[0]))

    @contextmanager
    def probe(self) -> Iterator[tuple[list[Any], VectorEnv]]:
        with self._inspected() as (batch, inner):
            yield inner, BatchVector(batch, self.spaces, self.max_episode_steps, runs_users_code=False)

    def require_trainable(self) -> None:
        with closing(self._opener.open()) as batch:
            refuse_known_normalisers(batch.vector)
            make_member = batch.core.env_fns[0] if batch.has_members else None
        if make_member is not None and not self.has_plain_resets:
            refuse_normalisers(lambda: conventional(make_member()))

    def vector(self, num_envs: int, threads: int = 1, processes: int = 0) -> VectorEnv:
        return self.open(for_training=True)

    def open(self, for_training: bool = False) -> BatchVector:
        batch = self._opener.open(for_training)
        return BatchVector(batch, self.spaces, self.max_episode_steps, not self.has_plain_resets)

    def several(self, count: int) -> list[Env]:
        return [OwnGenerators(env) for env in self._members(for_training=True)[:count]]

    def single(self) -> Env:
        first, *others = self._members()
        for env in others:
            env.close()
        return first

    def _members(self, for_training: bool = False) -> list[Env]:
        batch = self._opener.open(for_training)
        if type(batch.vector) is not SyncVectorEnv:
            batch.close()
            raise UserError(
                f"This steps environments one at a time, which {type(batch.vector).__name__} cannot do. Give env an "
                "id, a function that makes one environment, or a SyncVectorEnv without vector wrappers."
            )
        return [conventional(limited(env, self.max_episode_steps)) for env in batch.members]

    def rendering(self, max_steps: int | None = None) -> EnvSource:
        if not self._renders:
            raise UserError(f'{self.name} gives no video: it does not render with render_mode="rgb_array".')
        source = copy.copy(self)
        source.max_episode_steps = shortened(self.max_episode_steps, max_steps)
        return source


def _traits(batch: Batch, inner: list[Any]) -> set[str]:
    return set[str]().union(*map(names.traits, [*inner, *batch.members]))


def _own_limit(batch: Batch) -> int | None:
    if batch.members_have("_max_episode_steps"):  # Gymnasium's TimeLimit
        return max(batch.core.call("_max_episode_steps"))
    limit = getattr(batch.core, "max_episode_steps", None) or (batch.core.spec and batch.core.spec.max_episode_steps)
    return int(limit) if isinstance(limit, int | np.integer) else None
