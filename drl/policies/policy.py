"""A trained agent on its own, and the file that holds it."""

import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from drl.algorithms import Algorithm
from drl.algorithms.devices import choose_device
from drl.algorithms.registry import validate
from drl.config.plugins import parts_of
from drl.core.errors import UserError
from drl.core.records import Array, State
from drl.core.seeds import Stream, generator
from drl.envs import EnvSource, Spaces
from drl.envs.gym import all_finite
from drl.envs.names import import_requested
from drl.envs.spaces import MASK_KEY
from drl.nets import Memory, PolicyNetwork
from drl.ops.masks import epsilon_greedy
from drl.policies.batches import as_array, read_masks, read_parts
from drl.storage.folder import RunFolder
from drl.storage.pretrained import advice_for_missing_policy
from drl.storage.trees import read_tree, write_tree

# A large batch goes through the network in pieces, which bounds the memory that its activations take.
_MOST_ROWS, _MOST_NUMBERS = 4096, 2**22


@dataclass(eq=False, repr=False)
class Policy:
    """A trained agent, as `drl.load` returns it. Its calls take observations as the environment gives them.

    An action mask that is part of a Dict observation is read from there. A prediction run's network gives no action,
    so its policy acts as the policy that the run followed, or else at random.

    A recurrent policy remembers what `act` or `act_batch` has seen, until `reset`. `value`, `q_values` and
    `probabilities` take their observation as the next one and leave the memory as it is, so call them before `act`.

    Attributes:
        network: The PyTorch module, a `PolicyNetwork` in evaluation mode with its normalisers inside. Its `predict`
            takes what `encode_batch` gives, and returns named tensors that carry gradients.
        spaces: The environment's `Spaces`.
        config: The settings of the run that trained the policy.
        steps: The environment steps that the policy was trained for.
        score: The mean return of an evaluation of these very weights, or None.
    """

    network: PolicyNetwork
    spaces: Spaces
    config: Algorithm
    steps: int
    score: float | None = None
    followed: "Policy | None" = None

    def __post_init__(self) -> None:
        self.device = next(self.network.parameters()).device
        self._rng = generator(self.config.seed, Stream.ACTING)
        self._states: Array | None = None  # a row for each episode under way

    def __repr__(self) -> str:
        return f"Policy({self.config.recipe} on {self.config.env}, after {self.steps:,} steps)"

    @property
    def is_random(self) -> bool:
        return "action" not in self.network.output_names and (self.followed is None or self.followed.is_random)

    def reset(self, ended: Any = None) -> None:
        """Clears a recurrent policy's memory. Call it before each episode. Other policies ignore it.

        Args:
            ended: A flag for each row of `act_batch`, in shape [N]. Only the rows with true are cleared.
        """
        if ended is None or self._states is None:
            self._states = None
            return
        flags = np.atleast_1d(as_array(ended))
        if flags.shape != self._states.shape[:1] or not np.isin(flags, (0, 1)).all():
            raise UserError(f"reset takes a flag for each of the {len(self._states)} episodes, not {ended!r:.100}.")
        self._states[flags.astype(bool)] = 0

    def initial_states(self, count: int) -> Array | None:
        """What so many new episodes remember, or None if the network is not recurrent."""
        return np.zeros((count, self.network.state_size), np.float32) if self.network.state_size else None

    def _remembered(self, count: int) -> Array | None:
        """A copy, so that a call that fails changes nothing."""
        if self._states is None:
            return self.initial_states(count)
        if len(self._states) != count:
            raise UserError(
                f"This recurrent policy remembers {len(self._states)} episodes, and was given {count} observations. "
                "Give one for each episode, in the same order, or call policy.reset() first."
            )
        return self._states.copy()

    def act(self, observation: Any, mask: Any = None, *, sample: bool = False) -> Any:
        """Returns the best legal action, in the form and units that the environment takes.

        Args:
            observation: One observation. One that does not fit the space, or holds a NaN, is refused.
            mask: A flag for each action, true where it is legal.
            sample: A policy-gradient or SAC policy samples the action instead.
        """
        encoded, masks = self._batch_of_one(observation), self._masks_for_one(observation, mask)
        chosen = self._choose(encoded, masks, sample, states := self._remembered(1))
        self._states = states
        return self.spaces.actions.for_env(chosen)[0]

    def act_batch(self, observations: Any, masks: Any = None, *, sample: bool = False) -> Array:
        """Returns what `act` gives for N observations, in shape [N], or [N, *shape] for a Box or several parts.

        A Tuple or Dict action comes as a tuple or dict of batches. A recurrent policy treats each row as the next step
        of a separate episode.

        Args:
            observations: A list, or an array or tensor whose first axis has length N. For a Dict or Tuple space, also
                a dict or tuple of batches, as Gymnasium's vector environments give.
            masks: Flags of the legal actions, in shape [N, action]; or a list of masks as `act` takes them.
            sample: A policy-gradient or SAC policy samples the actions instead.
        """
        parts = read_parts(self.spaces, observations)
        legal, actions = read_masks(self.spaces, masks, parts), self.spaces.actions
        count, rows = (
            len(next(iter(parts.values()))),
            min(_MOST_ROWS, _MOST_NUMBERS // math.prod(self.spaces.shape) + 1),
        )
        chosen = np.empty((count, *actions.shape), actions.dtype)
        states = self._remembered(count)
        for piece in (slice(start, start + rows) for start in range(0, count, rows)):
            encoded = self._encode(part[piece] for part in parts.values())
            flags, remembered = (None if whole is None else whole[piece] for whole in (legal, states))
            chosen[piece] = self._choose(encoded, flags, sample, remembered)
        self._states = states
        return actions.batch_for_env(chosen)

    def encode_batch(self, observations: Any) -> torch.Tensor:
        """Returns the input of `network` for the N `observations` of `act_batch`, in shape [N, *spaces.shape]."""
        return torch.from_numpy(self._encode(read_parts(self.spaces, observations).values())).to(self.device)

    def _encode(self, parts: Iterable[Array]) -> Array:
        arrays = [part.arrange(batch) for part, batch in zip(self.spaces.parts, parts, strict=True)]
        return self.spaces.join(arrays, arrays[0].shape[:1]).copy()  # a user's network may write to its input

    def _choose(self, encoded: Array, masks: Array | None, sample: bool, states: Array | None) -> Array:
        actions = self.actions(encoded, masks, [self._rng] * len(encoded) if sample else None, states)
        if not self.is_random:
            return actions
        legal = np.ones((len(encoded), self.spaces.num_actions), bool) if masks is None else masks
        return epsilon_greedy(actions, legal, 1.0, self._rng)

    def value(self, observation: Any, mask: Any = None) -> float:
        """Returns the expected return from one `observation`: V, or the value of the best action that `mask` allows.

        It is in the environment's units. With `clip_rewards`, as on Atari, it is a sum of clipped rewards.
        """
        return float(
            self._output("value", observation, mask, "This policy was trained without a baseline, so it has no values.")
        )

    def q_values(self, observation: Any, mask: Any = None) -> Array:
        """Returns a Q agent's values for one `observation`, in shape [action] and in the units of `value`.

        Actions that `mask` forbids get float32's lowest number. An action of several parts has a value for each
        combination.
        """
        lack = f"{self.config.algorithm} has no value for each action. Use policy.value."
        return self._output("q_values", observation, mask, lack)

    def probabilities(self, observation: Any, mask: Any = None) -> Array:
        """Returns a policy-gradient agent's probabilities for one `observation`, in shape [action].

        Actions that `mask` forbids get 0. An action of several parts has the choices of each part in turn.
        """
        refusal = "Only policy gradients with discrete actions have probabilities."
        return self._output("probabilities", observation, mask, refusal)

    @torch.inference_mode()
    def actions(
        self,
        encoded: Array,
        masks: Array | None,
        rngs: Sequence[np.random.Generator] | None = None,
        states: Array | None = None,
    ) -> Array:
        """For a batch of observations from `spaces.encode`: the best, or with a generator for each, drawn.

        `states` come from `initial_states`, and are moved on by one step in place.
        """
        if rngs is None and self.is_random:
            return np.zeros(len(encoded), np.int64)  # callers always explore instead
        if rngs is None and self.followed:
            return self.followed.actions(encoded, masks)
        recurrent: dict[str, Any] = (
            {} if states is None else {"memory": Memory(torch.from_numpy(states).to(self.device))}
        )
        if rngs is None:
            actions = self.network.best_actions(*self._tensors(encoded, masks), **recurrent).cpu().numpy()
        else:
            actions = self.network.sample_actions(*self._tensors(encoded, masks), rngs, **recurrent)
        if states is not None:
            states[:] = recurrent["memory"].state.cpu().numpy()
        return actions

    @torch.inference_mode()
    def outputs(self, encoded: Array, masks: Array | None = None, states: Array | None = None) -> dict[str, Array]:
        """The network's named outputs, for a batch of observations from `spaces.encode`."""
        recurrent: dict[str, Any] = {} if states is None else {"state": torch.from_numpy(states).to(self.device)}
        outputs = self.network.predict(*self._tensors(encoded, masks), **recurrent)
        return {name: batch.cpu().numpy() for name, batch in outputs.items()}

    def _tensors(self, encoded: Array, masks: Array | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        mask = None if masks is None else torch.from_numpy(masks).to(self.device)
        return torch.from_numpy(encoded).to(self.device), mask

    def _output(self, name: str, observation: Any, mask: Any, refusal: str) -> Array:
        if name not in self.network.output_names:
            raise UserError(refusal)
        encoded, masks = self._batch_of_one(observation), self._masks_for_one(observation, mask)
        return self.outputs(encoded, masks, self._remembered(1))[name][0]

    def _masks_for_one(self, observation: Any, mask: Any) -> Array | None:
        if mask is None and self.spaces.observes_mask:
            return self.spaces.read_mask(self.spaces.newest_mask(observation[MASK_KEY]), final=True)[None]
        return None if mask is None else self.spaces.read_mask(mask)[None]

    def _batch_of_one(self, observation: Any) -> Array:
        if isinstance(observation, torch.Tensor):  # it may be on a GPU, or need gradients
            observation = observation.numpy(force=True)
        batch = self.spaces.encode(observation)[None].copy()
        if not all_finite(self.spaces.floats(batch)):
            raise UserError("The observation has a NaN or an infinity in it.")
        return batch

    def require_fit(self, source: EnvSource) -> None:
        if not self.spaces.matches(source.spaces):
            raise UserError(f"The policy is for {self.spaces}, but {source.name} has {source.spaces}.")

    def to_tree(self) -> State:
        return {
            "network": self.network.state_dict(),
            "spaces": self.spaces.to_json(),
            "config": self.config.model_dump(),
            "steps": self.steps,
            "score": self.score,
            "followed": self.followed and self.followed.to_tree(),
        }

    @classmethod
    def from_tree(cls, tree: State, device: str = "cpu") -> Self:
        config, spaces = validate(tree["config"]), Spaces.from_json(tree["spaces"])
        network = config.blank_network(spaces)
        try:
            network.load_state_dict(tree["network"])
        except RuntimeError as error:
            reason = " ".join(str(error).splitlines()[1:2]).strip()
            raise UserError(f"The saved weights do not fit {config.network} as it is now. {reason}") from error
        network.to(choose_device(device, spaces)).eval()
        followed = tree["followed"] and cls.from_tree(tree["followed"], device)
        return cls(network, spaces, config, tree["steps"], tree["score"], followed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and settings to `path`, a .safetensors file that `drl.load` and `init_from` take."""
        write_tree(Path(path), "policy", self.to_tree())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu", imports: Collection[str] = ()) -> Self:
        import_requested(imports)
        folder = RunFolder(path)
        file = folder.policy if folder.path.is_dir() else folder.path
        if not file.is_file():
            raise UserError(f"There is no policy at {file}. {advice_for_missing_policy(file)}")
        with parts_of(file.parent):
            return cls.from_tree(read_tree(file, "policy"), device)
