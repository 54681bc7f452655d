"""One run on the several processes that torchrun starts.

Rank 0 leads. It trains as a single process does, on a loop that stands for the loops of all the ranks. The others
follow: each holds its share of the run, does what that loop tells it, and touches no file.
"""

from drl.training.parallel.roles import train_together

__all__ = ["train_together"]
