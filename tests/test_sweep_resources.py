"""What a sweep asks Ray for. Ray itself is a mock here: test_sweeps.py runs the real one."""

from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest

from drl.runtime import machine
from drl.sweeps import cluster
from drl.sweeps.plan import Plan
from drl.sweeps.pool import Pool
from drl.sweeps.shares import Resources, share_out

GB = 10**9


def job(recipe, env, **changes):
    (only,) = Plan(recipe, [env], 1, [{"device": "cpu"} | changes], [], Path("sweep"), on_cluster=True).jobs({})
    return only


def requests(*jobs):
    """For each job, the options that it was given at `ray.remote` and at `.options`, on one node of 20 GB."""
    asked = []

    def remote(**fixed):
        return lambda function: MagicMock(options=lambda **options: asked.append(fixed | options) or MagicMock())

    with patch("drl.sweeps.pool.ray") as ray, patch.object(cluster, "connected"), patch("drl.sweeps.pool.wait"):
        ray.remote = remote
        ray.get_runtime_context().get_node_id.return_value = "1" * 56
        ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 16.0, "GPU": 1.0, "memory": 20.0 * GB}}]
        with Pool(None, 100, None, None, 0, False, print) as pool:
            for one in jobs:
                pool._launch(one)
    return asked


def test_ray_is_asked_for_a_replays_memory_and_for_a_fresh_worker_where_one_would_keep_it():
    atari = {"replay": {"capacity": "1M"}}
    small, large, small_on_gpu, large_on_gpu, kept_on_gpu = asked = requests(
        job("dqn", "CartPole-v1"),
        job("dqn", "pong", **atari),
        job("ppo", "CartPole-v1", device="cuda"),
        job("dqn", "pong", device="cuda", **atari),
        job("dqn", "pong", device="cuda", machine={"replay": "device"}, **atari),
    )
    replay = 84 * 84 * 10**6
    assert small["memory"] < GB < small_on_gpu["memory"] <= kept_on_gpu["memory"] < replay
    assert replay < large["memory"] < large_on_gpu["memory"] < replay + 3 * GB
    assert [one["num_cpus"] for one in asked] == [1, 8, 4, 8, 4]  # cores that memory leaves idle are shared out
    assert [one["max_calls"] for one in asked] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("recipe", "env", "larger", "least_bytes"),
    [
        ("rainbow", "CartPole-v1", {"replay": {"capacity": "10M"}}, 9e6 * 4 * 4),
        ("dqn", "CartPole-v1", {"model": {"hidden": [2000, 2000]}}, 2000**2 * 4 * 4),
        ("ppo", "CartPole-v1", {"rollout": {"steps": "1M"}}, 1e6 * 4 * 4),
        ("a3c", "CartPole-v1", {"a3c": {"workers": 16}, "num_envs": 16}, 2 * GB),
        ("sarsa", "MountainCar-v0", {"features": {"tiles": 500}}, 8 * 500**2 * 3 * 8),
    ],
)
def test_the_estimate_follows_whatever_takes_the_memory(recipe, env, larger, least_bytes):
    assert job(recipe, env, **larger).memory_bytes - job(recipe, env).memory_bytes > least_bytes


@pytest.mark.parametrize(
    ("nodes", "needed", "expected"),
    [
        ([(16, 0, 30)], 8, (5, 0, 8)),
        ([(2, 0, 4), (16, 0, 16)], 8, (8, 0, 8)),  # the small node does not set the share of the large one
        ([(2, 0, 4), (16, 0, 16)], 99, (16, 0, 16)),  # alone on the largest, and not in the queue for ever
    ],
)
def test_memory_limits_how_many_runs_go_at_once(nodes, needed, expected):
    assert share_out([Resources(*node) for node in nodes], 100, False, None, None, needed) == expected


def test_a_local_ray_is_told_of_a_jobs_memory_limit(monkeypatch):
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 3 * GB)
    with patch("ray.init") as init, cluster.connected(None, []):
        assert init.call_args.kwargs["_memory"] == 3 * GB
