"""The settings of a run that say how its environment is read."""

from drl.algorithms import Algorithm
from drl.core.errors import UserError
from drl.envs import EnvSource, Spaces


def configure_source(source: EnvSource, config: Algorithm, saved_spaces: Spaces | None = None) -> EnvSource:
    """A run that continues reads images as its `saved_spaces` did."""
    stated = {"first": False, "last": True}.get(config.features.channels)
    if stated is not None and (source.has_emulators or len(source.spaces.observation.shape or ()) < 3):
        raise UserError(f"features.channels is for your own images of three axes, and {source.name} gives none.")
    is_game = config.protocol != "none"
    source = source.for_run(
        channels_last=saved_spaces.channels_last if saved_spaces else stated,
        life_loss_ends_episode=config.life_loss_ends_episode,
        share_frames=is_game and config.shares_frames,
    )
    if not is_game:  # formats 1 and 2 took a game in a user's wrappers for any other environment
        source.protocol = None
    return source
