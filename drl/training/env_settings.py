"""The settings of a run that say how its environment is read."""

from drl.algorithms import Algorithm
from drl.algorithms.base import require_fitting_batch
from drl.core.errors import UserError
from drl.envs import EnvSource, Spaces


def configure_source(source: EnvSource, config: Algorithm, saved_spaces: Spaces | None = None) -> EnvSource:
    """A run that continues reads images as its `saved_spaces` did."""
    require_fitting_batch(config, source)
    spaces = config.read_spaces(source.spaces)
    has_channels = not source.has_emulators and any(len(image.read_shape) > 2 for image in spaces.images)
    if config.features.channels != "auto" and not has_channels:
        raise UserError(f"features.channels is for your own images of three axes, and {source.name} gives none.")
    is_game = config.protocol != "none"
    source = source.for_run(
        spaces.read_as(saved_spaces.channels_last) if saved_spaces else spaces,
        life_loss_ends_episode=config.life_loss_ends_episode,
        share_frames=is_game and config.shares_frames,
    )
    if not is_game:  # formats 1 and 2 took a game in a user's wrappers for any other environment
        source.protocol = None
    return source
