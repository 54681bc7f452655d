"""What an agent remembers: the last few frames, and the replay."""

from drl.memory.frame_stack import FrameStack
from drl.memory.replay import Replay

__all__ = ["FrameStack", "Replay"]
