"""The replay, against a twin that keeps every step of every episode in lists."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import as_bytes, train
from toy_envs import Tagged

import drl
from drl.algorithms import replay as assembly
from drl.core.records import TimeStep
from drl.envs import GymVector
from drl.memory import FrameStack, Priorities, Replay, replay

GAMMA = 0.5


class Fixture:
    def __init__(self, group_sizes, rows, stack, n_step, seed=0, prioritised=False):
        self.stack, self.n_step = stack, n_step
        self.rng = np.random.default_rng(seed)
        tags = iter(range(num_envs := sum(group_sizes)))
        self.groups = [GymVector([Tagged(next(tags)) for _ in range(size)]) for size in group_sizes]
        self.stacks = [FrameStack(size, (3,), stack, np.float32) for size in group_sizes]
        options = {"num_envs": num_envs, "stack": stack, "n_step": n_step, "gamma": GAMMA}

        def new_replay():
            ranked = {"priorities": Priorities(rows * num_envs)} if prioritised else {}
            return Replay(rows * num_envs, (3,), np.float32, 3, rng=np.random.default_rng(1), **options, **ranked)

        self.new_replay = new_replay
        self.replay = self.new_replay()
        self.episodes, self.turns = {}, 0

    def play(self, turns):
        for _ in range(turns):
            index = self.turns % len(self.groups)
            envs, self.turns = self.groups[index], self.turns + 1
            if envs.latest is None:
                step = envs.reset(self.rng.integers(1000, size=envs.num_envs))
            else:
                step = envs.step(self.rng.integers(3, size=envs.num_envs))
            step = step._replace(life_lost=~step.first & (self.rng.random(envs.num_envs) < 0.1))
            self.replay.add(step)
            acted_on = self.stacks[index].push(torch.from_numpy(step.observation), torch.from_numpy(step.first))
            for row, stack in zip(map(step._make, zip(*step, strict=True)), acted_on, strict=True):
                episode = self.episodes.setdefault(tuple(row.observation[:2]), [])
                episode.append(row)
                assert stack.tolist() == self.stack_at(episode, len(episode) - 1)

    def stack_at(self, episode, t):
        return [x for k in range(t - self.stack + 1, t + 1) for x in episode[max(0, k)].observation.tolist()]

    def expected(self, tag, number, t):
        episode, t = self.episodes[tag, number], int(t)
        total, discount, end = 0.0, 1.0, t
        while end - t < self.n_step and discount and not episode[end].last:
            end += 1
            total += discount * episode[end].reward
            discount *= 0 if episode[end].terminated or episode[end].life_lost else GAMMA
        after = self.stack_at(episode, end), episode[end].mask.tolist(), episode[t].mask.tolist()
        return self.stack_at(episode, t), episode[t + 1].action, total, discount, *after


@given(
    group_sizes=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    spare_rows=st.integers(0, 12),
    stack=st.integers(1, 4),
    n_step=st.integers(1, 5),
    seed=st.integers(0, 1000),
    prioritised=st.booleans(),
)
def test_samples_equal_the_naive_twin(group_sizes, spare_rows, stack, n_step, seed, prioritised):
    fixture = Fixture(group_sizes, stack + n_step + 1 + spare_rows, stack, n_step, seed, prioritised)
    for turn in range(40):
        fixture.play(50 if turn == 30 else 2)  # once, the whole ring goes by between two draws
        if fixture.replay.ready:
            for sampled in zip(*(column.tolist() for column in fixture.replay.sample(16)), strict=True):
                assert sampled == fixture.expected(*sampled[0][-3:])


@pytest.mark.parametrize("capacity", [1, 31, 33, 1025, 40_001])
@pytest.mark.parametrize("exponent", [0.2, 1.0])
def test_priorities_give_the_frequencies_and_weights_of_the_formula(capacity, exponent):
    rng = np.random.default_rng(0)
    rows = np.unique([0, capacity - 1, *rng.integers(capacity, size=6)])
    for errors in (
        10 ** rng.uniform(-4, -3, len(rows)),
        10 ** rng.uniform(3, 4, len(rows)),
        np.logspace(-7, 7, len(rows)),
    ):
        priorities = Priorities(capacity, exponent)
        priorities.update(rows, errors)
        chances = errors.clip(1e-4, 1e4) ** exponent
        chances /= chances.sum()
        counts = np.bincount(priorities.draw(20_000, rng), minlength=capacity)
        assert counts[rows].sum() == 20_000
        assert counts[rows] / 20_000 == pytest.approx(chances, abs=0.015)
        weights = (len(rows) * chances) ** -0.7
        assert priorities.weights(rows[None], 0.7)[0] == pytest.approx(weights / weights.max(), rel=1e-4)


def test_new_rows_rank_highest_and_a_late_error_cannot_revive_an_overwritten_one():
    fixture = Fixture([1], rows=8, stack=1, n_step=1, prioritised=True)
    fixture.play(8)
    old = np.unique(fixture.replay.sample_indices(500))
    fixture.replay.reprioritise(old, np.full(len(old), 100.0))
    fixture.play(5)
    usable = np.unique(fixture.replay.sample_indices(500))
    assert usable.min() > old.min()
    fixture.replay.reprioritise(old[old < usable.min()], np.full(np.sum(old < usable.min()), 1e4))
    counts = Counter(fixture.replay.sample_indices(20_000).tolist())
    assert [counts[row] * len(usable) / 20_000 for row in usable] == pytest.approx([1] * len(usable), abs=0.08)


@pytest.mark.parametrize("prioritised", [False, True])
def test_every_stored_transition_is_equally_likely(prioritised):
    fixture = Fixture([2], rows=20, stack=1, n_step=1, prioritised=prioritised)
    fixture.play(55)
    counts = Counter(map(tuple, fixture.replay.sample(60_000).observation.tolist()))
    rows = [[row for (tag, _), episode in fixture.episodes.items() if tag == env for row in episode] for env in (0, 1)]
    stored = {tuple(row.observation.tolist()) for column in rows for row in column[-20:-1] if not row.last}
    assert set(counts) == stored
    assert np.array(list(counts.values())) * len(stored) / 60_000 == pytest.approx(1, abs=0.08)


@given(turns=st.lists(st.integers(0, 30), min_size=1, max_size=8))
def test_a_block_changes_only_with_its_revision(turns):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "BLOCK_BYTES", 200)
        fixture = Fixture([2, 1], rows=11, stack=2, n_step=2)
    seen = {}
    for count in turns:
        fixture.play(count)
        state = fixture.replay.state_dict()
        for name, block in state["blocks"].items():
            now = as_bytes({"block": block})
            assert seen.setdefault((name, block.revision), now) == now
    twin = fixture.new_replay()
    twin.load_state_dict(state)
    if twin.ready:
        assert as_bytes(twin.sample(50)._asdict()) == as_bytes(fixture.replay.sample(50)._asdict())


def test_a_million_atari_steps_take_under_7_3_gb():
    buffer = Replay(1000, (1, 84, 84), np.uint8, 18, stack=4)
    held = buffer._frames.nbytes + sum(column.nbytes for column in buffer._columns.values())
    assert held == 1000 * buffer.row_bytes <= 1000 * 7300


def test_a_replay_that_cannot_fit_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(drl.UserError, match=r"needs 7,073,000,000,000 bytes .* [\d,]+ .* are free.*replay.capacity"):
        train("pong", set={"replay.capacity": "1e9"})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("free", "place"), [(12e9, "cuda"), (2e9, "cpu")])
def test_a_replay_too_large_for_the_gpu_goes_to_the_host(free, place, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (int(free), int(12e9)))
    monkeypatch.setattr(assembly.machine, "free_host_bytes", lambda: 10**10)
    assert assembly.place_replay(7 * 10**9, torch.device("cuda"), "auto").type == place


def test_a_finished_run_frees_its_replay_without_waiting_for_the_collector(monkeypatch):
    replays, build = [], assembly.ReplayAlgorithm.build_replay
    monkeypatch.setattr(
        assembly.ReplayAlgorithm, "build_replay", lambda *a: replays.append(weakref.ref(r := build(*a))) or r
    )
    gc.disable()
    try:
        train()
        assert [replay() for replay in replays] == [None]
    finally:
        gc.enable()


def test_the_few_transitions_among_idle_rows_are_found():
    memory, nothing = Replay(4000, (1,), np.float32, 1, num_envs=1000), np.zeros(1000)
    for turn in range(4):
        observations, first = np.arange(1000, dtype=np.float32)[:, None], (np.arange(1000) != 7) | (turn == 0)
        memory.add(TimeStep(observations, True, nothing, nothing, first, *[nothing > 0] * 3, nothing, nothing))
    assert memory.sample(64).observation.unique().tolist() == [7]


def test_misuse_is_explained():
    fixture = Fixture([1], rows=5, stack=1, n_step=1)
    with pytest.raises(ValueError, match="too little to sample"):
        fixture.replay.sample(1)
    with pytest.raises(ValueError, match="too small"):
        Replay(5, (3,), np.float32, 2, num_envs=4)
    with pytest.raises(ValueError, match="one row before"):
        fixture.replay.add(GymVector([Tagged(), Tagged()]).reset([0, 1]))
