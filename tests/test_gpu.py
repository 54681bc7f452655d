"""Whole runs on a real GPU, for each kind of network, loss and space."""

import pytest
from support import ROLLOUT_RECIPES, assert_same_state, train
from test_capture import ATARI, CASES, train_with
from test_observation_parts import Rig, SteeredRig
from test_several_actions import Dials

import drl

pytestmark = pytest.mark.gpu

FEWER_UPDATES = {"dqn.update_every_steps": 8, "dqn.target_sync_steps": 16}
# Whether a kernel repeats its bits depends on the operators that it serves, which only a GPU can show.
MORE_CASES = [
    *[("pong", {**ATARI, "recipe": name, "set": FEWER_UPDATES}) for name in ("dqn-fast", "rainbow", "qr-dqn", "drq")],
    ("pong", {**ATARI, "recipe": "pqn", "set": {"model.recurrent": "gru"}}),
    ("CartPole-v1", {"recipe": "a2c", "set": {"model.recurrent": "lstm"}}),
    ("CartPole-v1", {"recipe": "c51", "set": {}}),
    ("FrozenLake-v1", {"set": {}}),
    (Dials, {"recipe": "ppo", "set": {}}),
    (Rig, {"max_episode_steps": 5, "set": {}}),
    (SteeredRig, {"recipe": "sac", "max_episode_steps": 5, "set": {"sac.update_every_steps": 8}}),
]


@pytest.mark.parametrize(("env", "options"), CASES + MORE_CASES)
def test_eager_captured_resumed_and_host_replay_agree(env, options, caplog):
    # `auto` is bfloat16 on the GPUs that have it.
    options = options | {"device": "cuda", "horizon_steps": 400, "set": options["set"] | {"machine.precision": "auto"}}
    train_with(env, options, {"machine.graphs": False}, out="eager")
    train_with(env, options, {}, out="captured")
    assert_same_state("eager", "captured")
    for steps in (300, 600):
        train_with(env, options, {}, out="split", steps=steps)
    assert_same_state("eager", "split")
    if options.get("recipe") not in ROLLOUT_RECIPES:
        train_with(env, options, {"machine.replay": "host"}, out="host")
        assert_same_state("eager", "host")
    assert "could not be captured" not in caplog.text


def test_a_run_moves_between_a_gpu_and_a_cpu():
    for steps, device in ((200, "cuda"), (400, "cpu"), (600, "cuda")):
        run = train("pong", steps=steps, device=device, **ATARI)
        assert run.updates == (run.steps - 100) // 4
    observation, _ = drl.make_env("pong").reset(seed=0)
    assert drl.load(run).q_values(observation) == pytest.approx(drl.load(run, "cuda").q_values(observation), abs=1e-2)
