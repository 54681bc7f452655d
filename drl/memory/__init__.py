"""What an agent remembers: the last few frames, the replay and the rollout."""

from drl.memory.frame_stack import FrameStack
from drl.memory.priorities import Priorities
from drl.memory.replay import Replay
from drl.memory.rollout import Rollout

__all__ = ["FrameStack", "Priorities", "Replay", "Rollout"]
