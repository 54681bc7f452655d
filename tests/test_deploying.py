"""Videos show the episodes that are scored, and exported policies act as the agent does."""

import io
import os
import re
import tracemalloc
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from PIL import Image, ImageSequence
from support import ROOT, assert_same_state, command, events, python, train
from toy_envs import Aim, Guess, Loop

import drl
from drl import nets
from drl.core import extras
from drl.envs import AtariEnv
from drl.policies.recording import _following_the_robot

PONG = ROOT / "checkpoints/pretrained/pong.safetensors"


def frames_of(path):
    with closing(imageio_ffmpeg.read_frames(str(path))) as reader:
        width, height = next(reader)["size"]
        return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


class Counter(Loop):
    """Ignores its seed, and shows its score so far as a shade of grey."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        self.score = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.score += (reward := int(np.random.default_rng().integers(1, 20)))
        return 0, reward, False, False, {}

    def render(self):
        return np.full((33, 35, 3), self.score % 256, np.uint8)


@pytest.mark.parametrize("name", ["a b.GIF", "-pipe:1.mp4"])
def test_a_video_shows_the_very_episodes_that_are_scored(name):
    result = drl.watch(train(Counter, steps=1, max_episode_steps=9), name, Counter, episodes=2)
    shades = [frame.mean() for frame in frames_of(Path(name).absolute())]
    assert len(shades) == 2 * 10
    assert shades[9::10] == pytest.approx(result.returns, abs=2)


@pytest.mark.parametrize(
    ("env", "recipe"),
    [("CartPole-v1", "ppo"), ("Pendulum-v1", "ppo"), ("drl/RobotMaze-v0", "dqn"), ("drl/Crawler-v0", "pqn")],
)
def test_watch_scores_as_eval_does_with_no_display(env, recipe, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    run = train(env, recipe, steps=50, max_episode_steps=12)
    assert drl.watch(run, "play.mp4", episodes=2, seed=5, overlay=True) == drl.evaluate(run, episodes=2, seed=5)
    assert frames_of("play.mp4")[0][:, -200:].std() > 10  # the panel has text in it


@pytest.mark.parametrize(("game", "protocol", "height"), [("breakout", "classic", 210), ("carnival", "sticky", 214)])
def test_the_colour_twin_plays_the_same_game(game, protocol, height):
    env = AtariEnv(game, "rgb_array", protocol=protocol)
    env.reset(seed=3)
    for action in np.random.default_rng(0).integers(4, size=100):
        grey = env.step(action)[0]
        shrunk = np.asarray(Image.fromarray(env.render()).convert("L").resize((84, 84), Image.Resampling.BOX))
        assert np.abs(shrunk - grey.astype(int)).mean() < 6
        assert env._games[0].latest.score == env._games[1].latest.score
    assert env.render().shape == (height, 160, 3)
    assert np.ptp(env.render(), axis=2).max() > 100


@pytest.mark.parametrize("name", ["play.gif", "play.mp4"])
def test_frames_are_streamed_and_not_kept(name):
    policy = drl.load(train(Counter, steps=1, max_episode_steps=150))
    drl.watch(policy, name, Counter, max_steps=1)
    tracemalloc.start()
    drl.watch(policy, name, Counter)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 330 * 350 * 3


def test_the_commands_write_their_files():
    watched = command("watch", PONG, "--out", "pong.gif", "--max-steps", 20, "--overlay")
    assert (watched.returncode, watched.stderr) == (0, "")
    assert len(list(ImageSequence.Iterator(Image.open("pong.gif")))) == 21
    exported = command("export", PONG, "--out", "pong.onnx")
    assert (exported.returncode, exported.stderr) == (0, "")
    assert os.fsencode(ROOT) not in Path("pong.onnx").read_bytes()

    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)[1]
    played = python(f"{example}\nimport sys; assert 'torch' not in sys.modules")
    policy, env = drl.load(PONG), drl.make_env("PongNoFrameskip-v4")
    (observation, _), score, over = env.reset(seed=0), 0, False
    while not over:
        observation, reward, over, _, _ = env.step(policy.act(observation))
        score += reward
    assert (played.stderr, float(played.stdout)) == ("", score)
    assert score >= 18


def test_evaluation_clips_reach_tensorboard_and_change_nothing():
    train("drl/RobotMaze-v0", out="plain")
    run = train("drl/RobotMaze-v0", set={"eval.clip_steps": 5})
    (clip,) = [value.image for event in events(run) for value in event.summary.value if value.tag == "eval/clip"]
    assert 2 <= Image.open(io.BytesIO(clip.encoded_image_string)).n_frames <= 6
    assert_same_state("plain", run)


def test_mistakes_are_reported_first_and_cost_no_file(monkeypatch):
    class Breaking(Counter):
        def render(self):
            return super().render()[: 33 - (self.score > 0)]

    run = train(Counter, steps=1, max_episode_steps=9)
    Path("kept.mp4").write_text("earlier")
    for call, message in [
        (lambda: drl.watch(run, "play.avi", Counter), r"end in \.mp4 or \.gif"),
        (lambda: drl.watch(run, "nowhere/play.gif", Counter), "folder that exists"),
        (lambda: drl.watch(run, "kept.mp4", Loop), "gives no video"),
        (lambda: drl.watch(run, "kept.mp4", Breaking), "frames of one size"),
        (lambda: drl.export(run, "run/policy.safetensors"), r"end in \.onnx"),
        (lambda: train(Loop, out="other", set={"eval.clip_steps": 5}), "gives no video"),
    ]:
        with pytest.raises(drl.UserError, match=message):
            call()
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    for call, extra in [(drl.watch, "video"), (drl.export, "export")]:
        with pytest.raises(drl.UserError, match=rf'pip install "\.\[{extra}\]"'):
            call(run, "kept.mp4")
    assert sorted(path.name for path in Path().iterdir()) == ["kept.mp4", "run"]
    assert Path("kept.mp4").read_text() == "earlier"


NESTED = spaces.Dict(
    z=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-9, 9, (2, 2), np.float64)]),
    a=spaces.MultiDiscrete([[3, 4]], start=[[1, -2]]),
    b=spaces.MultiBinary(3),
)


def parts_of(observations, name="observation"):
    first = observations[0]
    if not isinstance(first, dict | tuple):
        return {name: np.array(observations)}
    keys = first if isinstance(first, dict) else range(len(first))
    return {k: v for key in keys for k, v in parts_of([o[key] for o in observations], f"{name}.{key}").items()}


@pytest.mark.parametrize(
    ("env", "recipe", "settings"),
    [
        (lambda: Guess(NESTED), "ppo", {}),
        (lambda: Guess(spaces.Discrete(50, start=-7)), "rainbow", {}),
        (lambda: Guess(spaces.Box(0, 255, (40, 44, 3), np.uint8)), "pqn", {}),
        (
            lambda: Guess(spaces.Box(0, 255, (2, 20, 20, 3), np.uint8)),
            "dqn-fast",
            {"network": "impala", "model.pool": 2, "model.spectral_norm": True},
        ),
        (Aim, "reinforce", {"actor_critic.baseline": False}),
        ("Pendulum-v1", "ppo", {}),
        ("MountainCar-v0", "sarsa", None),
        ("Blackjack-v1", "q-learning", None),
        ("FrozenLake-v1", "td-prediction", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_onnx_acts_as_the_agent_does_at_any_batch_size(env, recipe, settings):
    if settings is None:
        followed = drl.train("q-learning", env, steps=3000, out="followed", quiet=True) if "td" in recipe else None
        run = drl.train(recipe, env, steps=3000, quiet=True, set={"classic.policy": "followed"} if followed else {})
    else:
        run = train(env, recipe, steps=150, set=settings)
    policy, session = drl.load(run), onnxruntime.InferenceSession(drl.export(run, "policy.onnx"))
    space = (env() if callable(env) else gym.make(env)).observation_space
    space.seed(0)
    observations = [space.sample() for _ in range(100)]
    masks = np.random.default_rng(0).random((100, policy.spaces.num_actions)) < 0.5
    masks[~masks.any(1), -1] = True

    for size, masked in [(1, False), (7, True), (100, False), (100, True)]:
        masked &= policy.spaces.actions.takes_masks
        given = parts_of(observations[:size]) | ({"mask": masks[:size]} if masked else {})
        names = [output.name for output in session.get_outputs()]
        for name, computed in zip(names, session.run(None, given), strict=True):
            ours = getattr(policy, "act" if name == "action" else name)
            expected = [ours(observations[i], masks[i] if masked else None) for i in range(size)]
            np.testing.assert_allclose(computed, np.array(expected), rtol=1e-4, atol=1e-5)
        assert names[0] == "action"


def test_your_own_network_is_exported_for_any_batch_size_or_refused():
    class Open(nets.Flatten):
        def __init__(self, spaces):
            super().__init__(spaces.shape)

    class Closed(Open):
        def forward(self, observations):
            return observations.reshape(len(observations), -1)

    class Branching(Open):
        def forward(self, observations):
            return observations if observations.sum() > 0 else -observations

    session = onnxruntime.InferenceSession(drl.export(train(steps=1, network=Open), "open.onnx"))
    assert session.run(["action"], {"observation": np.zeros((5, 4), np.float32)})[0].shape == (5,)
    for network in (Closed, Branching):
        with pytest.raises(drl.UserError, match="cannot be exported for any batch size"):
            drl.export(train(steps=1, network=network, out=network.__name__), "closed.onnx")


@pytest.mark.parametrize(("options", "camera"), [({}, 1), ({"default_camera_config": {"distance": 9}}, -1)])
def test_a_video_of_mujoco_follows_the_robot_unless_a_camera_was_chosen(options, camera):
    model = SimpleNamespace(ncam=2, camera=lambda number: SimpleNamespace(name=["side", "track"][number]))
    renderer = SimpleNamespace(camera_id=-1)
    core = SimpleNamespace(model=model, mujoco_renderer=renderer, spec=SimpleNamespace(kwargs=options))
    with _following_the_robot(SimpleNamespace(unwrapped=core)):
        assert renderer.camera_id == camera
    assert renderer.camera_id == -1
