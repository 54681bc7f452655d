"""`drl watch`: a video of a policy's episodes."""

import os
from collections.abc import Collection

from drl.config.overrides import read_count
from drl.core.extras import require_extra
from drl.envs import EnvFunction
from drl.policies.evaluation import Evaluation, evaluation_settings
from drl.policies.policy import Policy
from drl.policies.sources import saved_source
from drl.storage.folder import output_path


def watch(
    policy: Policy | str | os.PathLike[str],
    out: str | os.PathLike[str],
    env: str | os.PathLike[str] | EnvFunction | None = None,
    *,
    episodes: int | str = 1,
    seed: int | str = 0,
    max_steps: int | str | None = None,
    overlay: bool = False,
    imports: Collection[str] = (),
) -> Evaluation:
    """Records a video of the episodes that `evaluate` plays with the same seed. Returns their `Evaluation`.

    It needs the `video` extra, and no display.

    Args:
        policy: A `Policy`, a `Run`, a run's folder or a .safetensors file.
        out: The .mp4 or .gif file to write.
        env: An id, or a function that makes the environment with `render_mode="rgb_array"`. The default is the
            training environment.
        episodes, seed, imports: As in `evaluate`.
        max_steps: Truncates each episode after this many steps.
        overlay: Shows the score, and bars for action values, probabilities or continuous actions.
    """
    require_extra("video", "imageio_ffmpeg")
    from drl.policies.recording import record_video

    policy = policy if isinstance(policy, Policy) else Policy.load(policy, imports=imports)
    settings = evaluation_settings(policy, episodes=episodes)
    limit = None if max_steps is None else read_count("max_steps", max_steps)
    source = saved_source(policy.config, env, imports).rendering(limit)
    return record_video(policy, source, output_path(out), settings, read_count("seed", seed), overlay)
