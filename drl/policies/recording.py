"""Recording a video of the very episodes that are scored, optionally with what the agent thinks beside them."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from drl.config.sections import Eval
from drl.core.errors import UserError
from drl.core.formatting import format_number
from drl.core.records import Array
from drl.envs import EnvSource
from drl.envs.gym import Env
from drl.policies.evaluation import Evaluation, Evaluator
from drl.policies.playing import Playing
from drl.policies.policy import Policy
from drl.policies.video import video_file

_SMALLEST_SIDE = 320  # smaller frames are enlarged by a whole factor
_PANEL_WIDTH, _ROW_HEIGHT, _MARGIN = 220, 20, 8
_BACKGROUND, _TEXT, _BAR, _CHOSEN_BAR = "#15181d", "#e8e8e8", "#3a4656", "#2f7dd1"
# Not SDL's "dummy" driver: highway-env takes that as a sign to draw nothing, its observations included.
_HEADLESS = {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "offscreen"}


def record_video(
    policy: Policy, source: EnvSource, path: Path, settings: Eval, seed: int, overlay: bool = False
) -> Evaluation:
    """`source` is one that renders. Each step that is played gives a frame, and so does each episode's end."""
    panel = _Panel(policy, source) if overlay else None

    def add_frame(episode: Playing, env: Env) -> None:
        with _following_the_robot(env):
            frame = _rgb_bytes(env.render(), source.name)
        if (zoom := -(-_SMALLEST_SIDE // min(frame.shape[:2]))) > 1:
            frame = frame.repeat(zoom, 0).repeat(zoom, 1)
        add(np.hstack([frame, panel.draw(episode, len(frame))]) if panel else frame)

    with (
        _without_a_display(),
        video_file(path, source.frames_per_second) as add,
        closing(Evaluator(source, 1, parallel=1)) as evaluator,
    ):
        return evaluator.evaluate(policy, settings.episodes, seed, settings.epsilon, settings.sample, watch=add_frame)


@contextmanager
def _without_a_display() -> Iterator[None]:
    """MuJoCo's default opens a window, and aborts if it cannot. The process's settings come back afterwards."""
    headless = sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
    added = _HEADLESS.keys() - os.environ.keys() if headless else set()
    os.environ.update({name: _HEADLESS[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def _following_the_robot(env: Env) -> Iterator[None]:
    """Gymnasium 1.4's default MuJoCo camera stands still, and a walker soon leaves its view. The model's own follows.

    A camera that the user chose stays, and so does the one that any pixel observations come from.
    """
    core: Any = getattr(env, "unwrapped", None)
    renderer = getattr(core, "mujoco_renderer", None)
    chosen = getattr(core, "spec", None) and any("camera" in option for option in core.spec.kwargs)
    with ExitStack() as undo:
        if renderer and not chosen and renderer.camera_id == -1:
            undo.callback(setattr, renderer, "camera_id", -1)
            renderer.camera_id = next((i for i in range(core.model.ncam) if core.model.camera(i).name == "track"), -1)
        yield


def _rgb_bytes(rendered: Any, name: str) -> Array:
    """From grey, RGB or RGBA. Floats and flags run to 1 unless some are brighter, and 16-bit numbers to 65,535."""
    frame = np.atleast_3d(rendered) if np.ndim(rendered) == 2 else np.asarray(rendered)
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "biuf":
        raise UserError(f"{name} says that it renders, but its render() gave no RGB image.")
    frame = frame.repeat(3, 2) if frame.shape[2] == 1 else frame[..., :3]
    if frame.dtype == np.uint8:
        return frame
    levels = np.nan_to_num(frame.astype(np.float32))
    if frame.dtype.kind in "bf" and levels.max() < 2:  # with room for rounding above 1
        levels *= 255
    elif frame.dtype == np.uint16 and levels.max() > 255:
        levels /= 257
    return levels.round().clip(0, 255).astype(np.uint8)


class _Panel:
    """The score, and a bar for each legal action: its value, its probability, or how hard a motor is driven."""

    def __init__(self, policy: Policy, source: EnvSource) -> None:
        self._policy, self._names = policy, source.with_spaces(policy.spaces).action_names
        self._font = ImageFont.load_default(13)

    def draw(self, episode: Playing, height: int) -> Array:
        image = Image.new("RGB", (_PANEL_WIDTH, height), _BACKGROUND)
        pen, right = ImageDraw.Draw(image), _PANEL_WIDTH - _MARGIN
        title, bars = ("The end", []) if episode.over else self._bars(episode)
        chosen = [] if episode.chosen is None else self._policy.spaces.actions.places(episode.chosen[0])
        room = (height - _MARGIN) // _ROW_HEIGHT - 2
        if len(bars) > room:
            bars = sorted(sorted(bars, key=lambda bar: -bar[2])[:room])
        lines = [(f"Step {episode.length:,}", f"Score {format_number(episode.score, trim=True)}"), (title, "")]
        for row, (action, number, share) in enumerate(bars, len(lines)):
            top = _MARGIN + row * _ROW_HEIGHT
            end = _MARGIN + share * (right - _MARGIN)
            pen.rectangle((_MARGIN, top, end, top + _ROW_HEIGHT - 3), _CHOSEN_BAR if action in chosen else _BAR)
            lines.append((str(self._names[action])[:18], format_number(number, decimals=3)))
        for row, (name, number_text) in enumerate(lines):
            top = _MARGIN + row * _ROW_HEIGHT + 1
            pen.text((_MARGIN + 3, top), name, _TEXT, self._font)
            pen.text((right - 3, top), number_text, _TEXT, self._font, anchor="ra")
        return np.asarray(image)

    def _bars(self, episode: Playing) -> tuple[str, list[tuple[int, float, float]]]:
        """A title, and each bar's action, number and share of the full length."""
        policy, legal = self._policy, episode.mask.nonzero()[0]
        batches = policy.outputs(episode.observation[None], episode.mask[None], episode.state_before)
        outputs = {name: rows[0] for name, rows in batches.items()}
        if not policy.spaces.actions.takes_masks:
            assert episode.chosen is not None
            title, numbers = "Action", np.ravel(policy.spaces.actions.for_env(episode.chosen))
            shares = (episode.chosen[0].clip(-1, 1) + 1) / 2
        elif "q_values" in outputs:
            title, numbers = "Action values", outputs["q_values"][legal]
            shares = 0.1 + 0.9 * (numbers - numbers.min()) / (np.ptp(numbers) or 1)
        elif "probabilities" in outputs:
            title, numbers = "Action probabilities", outputs["probabilities"][legal]
            shares = numbers
        else:
            return f"Value {format_number(outputs['value'], decimals=3)}" if "value" in outputs else "", []
        return title, list(zip(legal.tolist(), numbers.tolist(), shares.tolist(), strict=True))
