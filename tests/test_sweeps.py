import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from support import SMALL, as_bytes, assert_same_state, contents, curve, flags, train
from toy_envs import Loop

import drl
from drl import cli, nets
from drl.runtime import machine
from drl.storage.checkpoint import Checkpoints
from drl.sweeps.local_ray import loopback_only
from drl.sweeps.plan import Plan
from drl.sweeps.pool import Pool
from drl.sweeps.shares import Resources, share_out
from drl.sweeps.variations import Range, describe, grid_points, read_space

# CartPole, which stalls after 400 steps until it is interrupted or a file is removed. It can also crash once.
GATED = """
import os, signal, time, gymnasium as gym
from gate_paths import CRASH, GATE

class Gated(gym.Wrapper):
    steps = 0

    def step(self, action):
        Gated.steps += 1
        if Gated.steps > 400 and GATE.exists():
            usual = signal.signal(signal.SIGINT, lambda *details: (usual(*details), GATE.unlink()))
            GATE.with_name("waiting").touch()
            while GATE.exists():
                time.sleep(0.05)
            signal.signal(signal.SIGINT, usual)
        if Gated.steps > 400 and CRASH.exists():
            CRASH.unlink()
            raise RuntimeError("a passing fault")
        return self.env.step(action)

gym.register("Gated-v0", lambda: Gated(gym.make("CartPole-v1").unwrapped), max_episode_steps=500)
"""
ENV = "gated:Gated-v0"
OFTEN = {"checkpoint.every_steps": 300}


@pytest.fixture(scope="module", autouse=True)
def _private_ray():
    """Ray's files and token stay out of the user's. Its sockets need a short path."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ):
        os.environ.update(RAY_TMPDIR=folder, TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex())
        yield


@pytest.fixture
def gated(monkeypatch):
    """A module and its neighbour, in a folder that no node would look in."""
    Path("code").mkdir()
    Path("code/gated.py").write_text(GATED)
    paths = f"from pathlib import Path\nGATE, CRASH = map(Path({str(Path.cwd())!r}).joinpath, ['gate', 'crash'])"
    Path("code/gate_paths.py").write_text(paths)
    monkeypatch.syspath_prepend(Path("code").absolute())
    yield
    for name in ("gated", "gate_paths"):
        sys.modules.pop(name, None)
    gym.registry.pop("Gated-v0", None)


def until(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def saved_steps(run):
    checkpoints = Checkpoints(Path(run, "state"))
    return checkpoints.load()["record"]["steps"] if checkpoints.file.exists() else 0


def assert_equals_a_single_run(run, **changes):
    single = train(run.config.env, seed=run.config.seed, out=Path("single", run.path), set=changes)
    assert as_bytes(drl.load(run).network.state_dict()) == as_bytes(drl.load(single).network.state_dict())
    assert curve(run, "episode/return") == curve(single, "episode/return")
    return single


def no_ray():
    return patch.object(ray, "init", side_effect=AssertionError("Ray was started"))


def test_a_sweep_survives_the_killing_of_a_node(gated):
    Path("mine.toml").write_text('extends = "dqn"\nsteps = 600')
    Path("gate").touch()

    def kill_a_node():
        try:
            until(lambda: all(saved_steps(f"sweep/mine-gated-Gated-v0-{seed}") for seed in range(2)))
            Path("mine.toml").unlink()
            # Ray kills only the node's manager. A worker would live a moment longer, and might finish its run.
            workers = psutil.Process(nodes[0].all_processes["raylet"][0].process.pid).children(recursive=True)
            cluster.remove_node(nodes[0], allow_graceful=False)
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
        finally:
            Path("gate").unlink()

    with loopback_only(), ThreadPoolExecutor() as threads:
        # The head trains nothing, so every run has to travel.
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False}, shutdown_at_exit=False)
        try:
            nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
            killing = threads.submit(kill_a_node)
            result = drl.sweep("mine.toml", ENV, seeds=2, out="sweep", address=cluster.address, set=SMALL | OFTEN)
            killing.result()
            Path("maze.txt").write_text("S.G")
            mazes = drl.sweep("q-learning", "maze.txt", seeds=1, out="mazes", address=cluster.address, steps=500)
        finally:
            cluster.shutdown()

    assert (len(result.runs), result.failures) == (2, {})
    assert sorted(len(list(run.path.glob("events.*"))) for run in result.runs) == [1, 2]  # one went on from a save
    for run in result.runs:
        assert_equals_a_single_run(run)
        assert not (run.path / "state").exists()
    assert [row["seeds"] for row in result.report.scores] == [2]
    # With no module to send, and no replay to drop.
    assert [(run.score, saved_steps(run)) for run in mazes.runs] == [(-2, 500)]


def test_a_local_sweep_stays_on_loopback_saves_on_ctrl_c_and_continues(gated, monkeypatch):
    Path("gate").touch()
    cores = str(machine.usable_cores())
    line = ["sweep", "dqn", "--env", ENV, "--seeds", "2", "--steps", "600", "--cores", cores, "--out", "sweep"]
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}code"}
    process = psutil.Popen(
        [sys.executable, "-m", "drl", *line, *flags({})],
        env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True,
    )  # fmt: skip
    try:
        until(Path("waiting").exists)
        family = [process, *process.children(recursive=True)]
        hosts = [ip_address(link.laddr.ip) for member in family for link in member.net_connections()]
        assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
        assert not any("dashboard.py" in " ".join(member.cmdline()[:3]) for member in family)
        with no_ray(), pytest.raises(drl.UserError, match="Another sweep"):
            drl.sweep("dqn", ENV, seeds=1, out="sweep", steps=600, set=SMALL)

        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        errors = process.communicate(timeout=180)[1]
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode == 130
    assert errors.splitlines()[-1].startswith("Saving the runs")
    until(lambda: not any(member.is_running() and member.status() != psutil.STATUS_ZOMBIE for member in family))
    assert 0 < saved_steps("sweep/dqn-gated-Gated-v0-0") < 600
    assert not Path("sweep/dqn-gated-Gated-v0-1").exists()

    Path("crash").touch()
    monkeypatch.setattr(machine, "usable_cores", lambda: 1)
    result = drl.sweep("dqn", ENV, seeds=2, out="sweep", steps=600, set=SMALL | OFTEN, keep_replay=True)
    assert (len(result.runs), result.failures, Path("crash").exists()) == (2, {}, False)
    for run in result.runs:
        assert_same_state(run, assert_equals_a_single_run(run))

    shutil.rmtree(result.runs[0].path / "state")
    with no_ray():
        assert drl.sweep("dqn", ENV, seeds=2, out="sweep", steps=600, set=SMALL).runs[0].score == result.runs[0].score
        before = contents("sweep")
        for change, message in [
            ({"steps": 900, "horizon_steps": 600}, "keep_replay=True"),
            ({"steps": 900}, "schedules are for 600"),
            ({"steps": 600, "gamma": 0.5}, "different run"),
        ]:
            with pytest.raises(drl.UserError, match=message):
                drl.sweep("dqn", ENV, seeds=2, out="sweep", set=SMALL, **change)
        assert contents("sweep") == before


def test_a_search_finds_the_best_settings_outlives_failures_and_repeats(monkeypatch):
    class Fragile(Loop):
        """Pays 1 a step, and breaks in an episode of over 70."""

        def reset(self, **options):
            self.steps = 0
            return super().reset(**options)

        def step(self, action):
            self.steps += 1
            if self.steps > 70:
                raise RuntimeError("snapped")
            return super().step(action)

    def search():
        space = "max_episode_steps=1..100"
        return drl.sweep(
            "sarsa", lambda: Fragile(), seeds=1, out="sweep", steps=300, search=space, trials=16, retries=0
        )

    monkeypatch.setattr(machine, "usable_cores", lambda: 1)
    monkeypatch.setattr("drl.sweeps.sweeping.report", lambda *arguments: None)  # it would draw a chart for each
    result = search()
    assert 60 < result.best["max_episode_steps"] == max(run.score for run in result.runs) <= 70
    assert set(result.failures.values()) == {"RuntimeError: snapped"}

    monkeypatch.setattr(Pool, "_launch", lambda pool, job: pool.failures.update({job.path: "launched again"}))
    again = search()
    assert (again.runs, again.best, again.failures.keys()) == (result.runs, result.best, result.failures.keys())


def test_a_grid_has_every_combination_in_a_folder_of_its_own():
    space = read_space(["model.hidden=[8],[8, 8]", "dqn.loss=huber, squared"])
    assert space == {"model.hidden": [[8], [8, 8]], "dqn.loss": ["huber", "squared"]}
    plan = Plan("dqn", ["CartPole-v1", "Acrobot-v1", "CartPole-v1"], 3, [], [], Path("sweep"), on_cluster=False)
    jobs = [job for point in grid_points(space) for job in plan.jobs(point)]
    settings = {(job.config.env, job.config.seed, str(job.config.model.hidden), job.config.dqn.loss) for job in jobs}
    assert len(jobs) == len({job.path for job in jobs}) == len(settings) == 2 * 3 * 4
    assert read_space({"a": "1..5", "b": "1e-5..1e-2:log"}) == {"a": Range(1, 5, False), "b": Range(1e-5, 1e-2, True)}


def test_a_head_without_a_gpu_plans_for_the_nodes_that_have_one():
    (job,) = Plan("dqn", ["pong"], 1, [{"device": "cuda"}], [], Path("sweep"), on_cluster=True).jobs({})
    assert (job.config.device, job.config.sized_for) == ("cuda", "cuda")


@pytest.mark.parametrize(
    ("nodes", "runs", "on_gpu", "given", "expected"),
    [
        ([(16, 0)], 100, False, (None, None), (1, 0)),
        ([(16, 0)], 3, False, (None, None), (5, 0)),
        ([(0, 0), (8, 0), (8, 0)], 3, False, (None, None), (4, 0)),
        ([(16, 1)], 100, True, (None, None), (4, 0.25)),
        ([(16, 1)], 3, True, (None, None), (5, 0.3333)),
        ([(2, 0), (32, 4)], 4, True, (None, None), (8, 1)),
        ([(16, 1)], 100, True, (None, 0.5), (8, 0.5)),
        ([(2, 1)], 100, True, (None, None), (1, 0.25)),
        ([(16, 1)], 100, True, (3, 0.1), (3, 0.1)),
    ],
)
def test_cores_and_gpus_are_shared_out(nodes, runs, on_gpu, given, expected):
    assert share_out([Resources(*node, 1000) for node in nodes], runs, on_gpu, *given, 1) == (*expected, 1)


@pytest.fixture
def refusal(capsys, monkeypatch):
    """What the command says, having stopped with status 2 before Ray started or anything was written."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments):
        before = contents(".")
        with no_ray(), patch.object(signal, "signal"), pytest.raises(SystemExit) as stop:
            cli.main(["sweep", "dqn", "--seeds", "2", "--out", "sweep", *arguments.split()])
        errors = capsys.readouterr().err
        assert (stop.value.code, errors.count("\n"), contents(".")) == (2, 1, before)
        return errors

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "names no environment"),
        ("--env CartPole-v1 Acrobot-v1 MountinCar-v0 --quiet", "Did you mean MountainCar-v0"),
        ("--env=CartPole-v1 MountinCar-v0", "Did you mean MountainCar-v0"),
        ("--env CartPole-v1 --seeds 0", "at least 1"),
        ("--env CartPole-v1 --set seed=3", "Use --seeds"),
        ("--env CartPole-v1 --network cnn", "cnn"),
        ("--env CartPole-v1 --cores 9999", "this machine offers"),
        ("--env CartPole-v1 --gpus 2", "share of one GPU"),
        ("--env CartPole-v1 --grid dqn.nstep=1,2", "Did you mean dqn.n_step"),
        ("--env CartPole-v1 --grid dqn.n_step=1,0", "dqn.n_step cannot be 0"),
        ("--env CartPole-v1 --grid dqn.n_step", "needs values"),
        ("--env CartPole-v1 --grid dqn.n_step=1..3", "use --search"),
        ("--env CartPole-v1 --search gamma=0.5..1.5", "gamma cannot be 1.5"),
        ("--env CartPole-v1 --search gamma=0..1:log", "not a range"),
        ("--env CartPole-v1 --search gamma=0.5,0.9 --grid dqn.n_step=1,2", "either"),
        ("--env CartPole-v1 Acrobot-v1 --search gamma=0.5,0.9", "one scale"),
        ("--env a/maze.txt b/maze.txt", "share the folder"),
        ("--env a/maze.txt --gamma 1 --set env_options.move_cost=0", "free moves"),
        ("--env CartPole-v1 --out a", "is not a drl sweep"),
        ("--env CartPole-v1 --address nowhere", "not HOST:PORT"),
    ],
)
def test_mistakes_are_reported_before_ray_starts(refusal, arguments, message):
    for folder, layout in [("a", "S.G"), ("b", "S..G")]:
        Path(folder).mkdir()
        Path(folder, "maze.txt").write_text(layout)
    assert message in refusal(arguments)


def test_a_missing_extra_is_reported_with_its_command(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert 'needs optuna. In a clone of drl, run: pip install ".[sweep]"' in refusal("--env CartPole-v1")


def test_a_network_of_your_own_and_a3cs_workers_run_under_a_sweep():
    class Narrow(nets.MLP):
        def __init__(self, spaces):
            super().__init__(nets.Flatten(spaces.shape), [3])

    options = {"seeds": 1, "steps": 300, "network": Narrow, "set": ["a3c.workers=1"], "quiet": True}
    sweep = drl.sweep("a3c", "CartPole-v1", out="sweep", **options)
    assert sweep.failures == {}
    assert drl.load(sweep.runs[0]).network.encoder.features == 3


def test_what_would_mislead_or_run_unasked_is_refused_before_ray_starts():
    Path("own.toml").write_text('extends = "ppo"\nnetwork = "unasked:Network"')
    with pytest.raises(drl.UserError, match="--import unasked"):
        Plan("own.toml", ["CartPole-v1"], 1, [], [], Path("sweep"), on_cluster=True).jobs({})
    with pytest.raises(drl.UserError, match="A sweep has one recipe"):
        drl.sweep("dqn", "CartPole-v1", seeds=1, out="sweep", grid="recipe=rainbow,ppo")
    with pytest.raises(drl.UserError, match="would share the folder"):
        drl.sweep("dqn", [lambda: Loop(), lambda: Loop()], seeds=1, out="sweep")
    assert describe({"dqn.loss": secrets.token_hex}) == "dqn.loss=secrets:token_hex"
    assert read_space(["steps=1k..2k", "a.b=../x,../y"]) == {"steps": Range(1000, 2000, False), "a.b": ["../x", "../y"]}
