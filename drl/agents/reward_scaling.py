"""Measures rewards on their way to a replay, so that an agent learns alike whether they are millionths or millions."""

from collections.abc import Sequence
from itertools import chain

from drl.core.records import Array, State
from drl.nets import CategoricalHead, QNetwork, TwinCriticNetwork
from drl.runtime import ranks

# A rare reward is at most this many units. Steady rewards of one unit add up to as many at γ 0.99.
_LARGEST_REWARD_UNITS = 100
# The unit and the atoms move rarely and far, so that the network learns in fixed terms nearly all the time.
_UNIT_GROWTH = 2
_RANGE_GROWTH = 1.5
# Rewards that are this many times larger or smaller than a loaded network's are taken to be in other units.
_OTHER_UNITS = 10


class ReturnRange:
    """How far from 0 a categorical head's atoms must reach, to cover the discounted sums of rewards so far.

    A sum ends at a terminal state and goes on across a time limit, as a return does. `reach` is in the
    environment's units. It is the same on both sides, so that an untrained network's values are near 0.
    """

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.reach = 0.0
        self._gamma = gamma
        # The worst and the best sum that ends at each environment's latest step.
        self._losses, self._gains = [0.0] * num_envs, [0.0] * num_envs

    def observe(self, envs: slice, rewards: list[float], terminal: Array, first: Array) -> None:
        rows = zip(range(envs.start, envs.stop), rewards, terminal.tolist(), first.tolist(), strict=True)
        for env, reward, ended, opens in rows:
            if not opens:  # the row that opens an episode is no step
                loss = min(0.0, self._gamma * self._losses[env] + reward)
                gain = max(0.0, self._gamma * self._gains[env] + reward)
                if (size := max(gain, -loss)) > self.reach:
                    self.reach = _RANGE_GROWTH * size
                self._losses[env], self._gains[env] = (0.0, 0.0) if ended else (loss, gain)

    def state_dict(self) -> State:
        return {"reach": self.reach, "losses": self._losses, "gains": self._gains}

    def load_state_dict(self, state: State) -> None:
        self.reach, self._losses, self._gains = state["reach"], list(state["losses"]), list(state["gains"])


class RewardScaling:
    """Keeps the `unit` of some networks near the mean size of the rewards that are not 0.

    The unit only grows, since the large rewards that raised it stay in the replay. Given a `return_range`, it
    moves their categorical heads' atoms too.
    """

    def __init__(
        self, networks: Sequence[QNetwork | TwinCriticNetwork], return_range: ReturnRange | None = None
    ) -> None:
        self._networks, self._range = networks, return_range
        self._with_atoms = [network for network in networks if return_range and isinstance(network, QNetwork)]
        self._unit = self._total = 0.0
        self._count = 0
        self._is_loaded = False
        self._doubted_unit = self._largest = 0.0

    def keep_loaded_values(self, *, has_unit: bool, same_task: bool) -> None:
        """For networks that start from trained weights. With `has_unit`, their unit was measured as this one is."""
        network = self._networks[0]
        assert network.unit is not None
        self._is_loaded, self._unit = True, network.unit.item() if has_unit else 0.0
        self._doubted_unit = 0.0 if same_task else self._unit
        if self._range and isinstance(network.returns, CategoricalHead):
            self._range.reach = (network.returns.support[-1] * network.unit).item()

    def observe(self, envs: slice, rewards: Array, terminal: Array, first: Array, trained: bool = True) -> None:
        """Sees one step of those environments, before anything is learned from it.

        A network's values are kept only once it is `trained` on some rewards. Until then its random initial weights
        are worth more, and moving the atoms again and again would blur them into a few copies.
        """
        keep_values = self._is_loaded or (trained and self._unit > 0)
        if trained and self._count:
            self._doubted_unit = 0.0
        listed = rewards.tolist()  # plain Python is quicker than NumPy on so few
        grown = _UNIT_GROWTH * self._unit
        largest = 0.0
        for reward in chain(*ranks.team.gather(listed)):
            if reward:
                self._total += (size := abs(reward))
                self._count += 1
                if size > largest:
                    largest = size
        if self._doubted_unit:
            self._reconsider_unit(largest)
        elif largest > grown:  # nothing smaller can raise the unit
            typical = max(self._total / self._count, largest / _LARGEST_REWARD_UNITS)
            if typical > grown:
                for network in self._networks:
                    network.change_unit(typical, keep_values)
                self._unit = typical
        if self._range:
            before = self._range.reach
            self._range.observe(envs, listed, terminal, first)
            self._range.reach = max(ranks.team.gather(self._range.reach))
            if self._range.reach > before:
                for network in self._with_atoms:
                    network.move_atoms(self._range.reach / self._unit, keep_values)

    def _reconsider_unit(self, largest: float) -> None:
        """Another task may pay in other units. The weights then stay as they are, so values scale with the rewards."""
        if not largest:
            return
        self._largest = max(self._largest, largest)
        typical = max(self._total / self._count, self._largest / _LARGEST_REWARD_UNITS)
        differs = typical > _OTHER_UNITS * self._doubted_unit or self._largest < self._doubted_unit / _OTHER_UNITS
        before, self._unit = self._unit, typical if differs else self._doubted_unit
        for network in self._networks if self._unit != before else ():
            network.change_unit(self._unit, keep_values=False)
            if self._range and isinstance(network, QNetwork):
                network.move_atoms(self._range.reach / before, keep_values=False)
        if self._range:
            self._range.reach *= self._unit / before

    def state_dict(self) -> State:
        sizes: State = {"unit": self._unit, "total": self._total, "count": self._count}
        if self._is_loaded:
            sizes["loaded"] = [self._doubted_unit, self._largest]
        return sizes | ({"range": self._range.state_dict()} if self._range else {})

    def load_state_dict(self, state: State) -> None:
        self._unit, self._total, self._count = state["unit"], state["total"], state["count"]
        self._is_loaded, (self._doubted_unit, self._largest) = "loaded" in state, state.get("loaded", (0.0, 0.0))
        if self._range:
            self._range.load_state_dict(state["range"])
