"""Writing a run's policies, summary and state."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch

from drl.algorithms import Algorithm, Trainer
from drl.core.errors import NumericalError
from drl.envs import EnvSource
from drl.policies.policy import Policy
from drl.runtime import machine
from drl.runtime.generators import global_state
from drl.storage.checkpoint import Checkpoints
from drl.storage.events import EventLog
from drl.storage.folder import RunFolder
from drl.storage.record import Record
from drl.training.monitor import Monitor


@dataclass
class Saver:
    config: Algorithm
    source: EnvSource
    folder: RunFolder
    trainer: Trainer
    record: Record
    checkpoints: Checkpoints
    log: EventLog
    monitor: Monitor
    followed: Policy | None  # it acts in place of the network
    after_save: Callable[[], None]

    def __post_init__(self) -> None:
        self._loop = self.trainer.loop
        self.saved_at, self._saved_time = self._loop.steps, time.monotonic()
        self._lone_policy_at: int | None = None  # the step of a policy that was saved without the state
        self._best_score = Policy.load(self.folder.best).score if self.folder.best.exists() else None
        self._machine = machine.describe(self.trainer.device)
        self._began = time.perf_counter() - self.record.seconds

    @property
    def is_overdue(self) -> bool:
        return 0 < self.config.checkpoint.every_seconds <= time.monotonic() - self._saved_time

    @property
    def what_is_kept(self) -> str:
        policy = "" if self._lone_policy_at is None else f", and the policy of step {self._lone_policy_at:,}"
        return f"The checkpoint of step {self.saved_at:,} is kept{policy}."

    def checked_policy(self) -> Policy:
        """Around the live network. Raises `NumericalError` if that has a NaN."""
        self._loop.take_metrics(peek=True)  # a NaN in the metrics is nearer to the source
        policy = Policy(
            self.trainer.network(), self.source.spaces, self.config, self._loop.steps, followed=self.followed
        )
        for name, weights in policy.network.state_dict(keep_vars=True).items():
            if not torch.is_tensor(weights):  # a layer's extra state
                continue
            may_be_infinite = "encoder." in name and not weights.requires_grad  # as a user's attention mask is
            if (weights.isnan() if may_be_infinite else ~weights.isfinite()).any():
                raise NumericalError(f"the network's {name} is not finite; try a new run with a lower learning rate")
        policy.score = self.record.score if self.record.evaluated_at == self._loop.steps else None
        return policy

    def save_if_best(self, policy: Policy, score: float) -> None:
        if self._best_score is None or score >= self._best_score:
            self._best_score = policy.score = score
            policy.save(self.folder.best)

    def keep_policy(self) -> None:
        (file := self.folder.kept_policy(self._loop.steps)).parent.mkdir(exist_ok=True)
        self.checked_policy().save(file)

    def save_policy_alone(self) -> None:
        self.checked_policy().save(self.folder.policy)
        self._lone_policy_at = self._loop.steps

    def save_start(self) -> None:
        """So that a policy without a state always means that the state was removed."""
        if not self.checkpoints.file.exists():
            self.log.text(0, "settings", self.config.to_toml())
            self._save_state()

    def save(self) -> None:
        """The state goes last. If the process dies between the files, resuming writes the others again."""
        record, config = self.record, self.config
        self.checked_policy().save(self.folder.policy)
        record.steps, record.updates = self._loop.steps, self._loop.updates
        record.seconds = time.perf_counter() - self._began
        facts = {"env": config.env, "protocol": self.source.protocol, "seed": config.seed}
        facts |= {"eval_env": config.eval_env} if config.eval_env else {}
        scores = {"best_score": self._best_score, "training_score": self.monitor.recent_score}
        window = {"training_episodes": self.monitor.recent_episodes}
        self.folder.write_summary(record.summary() | scores | window | facts | self._machine)
        self._save_state()
        self.saved_at = self._loop.steps
        self.after_save()
        self._saved_time = time.monotonic()

    def _save_state(self) -> None:
        followed = self.followed
        self.checkpoints.save(
            {
                "config": self.config.model_dump(),
                "spaces": self.source.spaces.to_json(),
                "followed": followed and followed.to_tree(),
                "record": asdict(self.record),
                "loop": self._loop.state_dict(),
                "generators": global_state(self.trainer.device),
                "monitor": self.monitor.state_dict(),
                "events": self.log.state_dict(),
            }
        )
