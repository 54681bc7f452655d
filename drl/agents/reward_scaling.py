"""Measures rewards while DQN plays, so that it learns alike whether they are millionths or millions."""

from collections.abc import Sequence

from drl.core.records import Array, State
from drl.nets import QNetwork

# A rare reward is at most this many units. Steady rewards of one unit add up to as many at γ 0.99.
_LARGEST_REWARD_UNITS = 100
# The unit and the atoms move rarely and far, so that the network learns in fixed terms nearly all the time.
_UNIT_GROWTH = 2
_RANGE_GROWTH = 1.5
_RANGE_MARGIN = 0.05


class ReturnRange:
    """Where a categorical head's atoms belong: round the worst and the best discounted sums of rewards so far.

    A sum ends at a terminal state and goes on across a time limit, as a return does. `ends` is in the
    environment's units, and is None until there has been a reward.
    """

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.ends: list[float] | None = None
        self._gamma = gamma
        self._lowest = self._highest = 0.0
        self._losses, self._gains = [0.0] * num_envs, [0.0] * num_envs

    def observe(self, envs: slice, rewards: list[float], terminal: Array, first: Array) -> None:
        rows = zip(range(envs.start, envs.stop), rewards, terminal.tolist(), first.tolist(), strict=True)
        for env, reward, ended, opens in rows:
            if not opens:  # the row that opens an episode is no step
                loss = min(0.0, self._gamma * self._losses[env] + reward)
                gain = max(0.0, self._gamma * self._gains[env] + reward)
                self._lowest, self._highest = min(self._lowest, loss), max(self._highest, gain)
                self._losses[env], self._gains[env] = (0.0, 0.0) if ended else (loss, gain)

        lowest, highest, (low, high) = self._lowest, self._highest, self.ends or (0, 0)
        if lowest < low or highest > high:
            margin = _RANGE_MARGIN * (highest - lowest)
            self.ends = [_RANGE_GROWTH * lowest - margin, _RANGE_GROWTH * highest + margin]

    def state_dict(self) -> State:
        return {"ends": self.ends, "seen": [self._lowest, self._highest], "losses": self._losses, "gains": self._gains}

    def load_state_dict(self, state: State) -> None:
        self.ends, (self._lowest, self._highest) = state["ends"], state["seen"]
        self._losses, self._gains = list(state["losses"]), list(state["gains"])


class RewardScaling:
    """Keeps the `unit` of some networks near the mean size of the rewards that are not 0.

    The unit only grows, since the large rewards that raised it stay in the replay. Given a `return_range`, it
    moves their categorical heads' atoms too.
    """

    def __init__(self, networks: Sequence[QNetwork], return_range: ReturnRange | None = None) -> None:
        self._networks, self._range = networks, return_range
        self._unit = self._total = self._largest = 0.0
        self._count = 0

    def observe(self, envs: slice, rewards: Array, terminal: Array, first: Array) -> None:
        """Sees one step of those environments, before anything is learned from it."""
        listed = rewards.tolist()  # plain Python is quicker than NumPy on so few
        if sizes := [abs(reward) for reward in listed if reward]:
            self._total += sum(sizes)
            self._count += len(sizes)
            self._largest = max(self._largest, *sizes)
            typical = max(self._total / self._count, self._largest / _LARGEST_REWARD_UNITS)
            if typical > _UNIT_GROWTH * self._unit:
                for network in self._networks:  # before the first reward, values mean nothing and are not worth keeping
                    network.change_unit(typical, keep_values=self._unit > 0)
                self._unit = typical
        if self._range:
            before = self._range.ends
            self._range.observe(envs, listed, terminal, first)
            if (ends := self._range.ends) and ends != before:
                for network in self._networks:
                    network.move_atoms(ends[0] / self._unit, ends[1] / self._unit, keep_values=before is not None)

    def state_dict(self) -> State:
        sizes = {"unit": self._unit, "total": self._total, "largest": self._largest, "count": self._count}
        return sizes | ({"range": self._range.state_dict()} if self._range else {})

    def load_state_dict(self, state: State) -> None:
        self._unit, self._total = state["unit"], state["total"]
        self._largest, self._count = state["largest"], state["count"]
        if self._range:
            self._range.load_state_dict(state["range"])
