"""Starting Ray on this machine, so that it contacts nothing else. No other module uses Ray's private names."""

import logging
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from drl.core.errors import UserError
from drl.core.spelling import option
from drl.runtime import machine

_OBJECT_STORE_BYTES = 100 * 2**20  # a local sweep passes only settings through it, and replays need the memory


def start() -> None:
    # At Ray's usual low priority, runs all but stop beside any other busy process.
    with loopback_only(), _environment(PYTHONPATH=os.pathsep.join(sys.path), RAY_worker_niceness="0"):
        try:
            ray.init(
                "local",
                num_cpus=machine.usable_cores(),
                resources={"TPU": 0},  # if it found one, Ray would ask a metadata service about it
                object_store_memory=_OBJECT_STORE_BYTES,
                _memory=machine.free_host_bytes(),  # unlike Ray's own figure, it heeds the limit of a SLURM job
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
        except RuntimeError as error:
            if str(error).startswith("Unknown keyword"):
                raise _unsupported("keyword _memory in ray.init") from error
            raise


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts within this listens on loopback, and contacts nothing beyond it, for as long as it runs.

    Ray has a public switch for neither. With its cluster mode on, it finds its address by a route to 8.8.8.8 and
    listens on every interface. Its API server asks three clouds' metadata services where it is, even with the
    dashboard and usage reporting off. A sweep has no use for that server.

    Afterwards this process reuses the address that it started with, and Ray's processes keep their environment.
    """
    _, cluster_variable = _private("ray._private.ray_constants", "ENABLE_RAY_CLUSTERS_ENV_VAR")
    with (
        _environment(**{cluster_variable: "0"}, RAY_USAGE_STATS_ENABLED="0"),
        _replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
        _replaced("ray._private.node:Node", "start_api_server", lambda *arguments, **options: None),
    ):
        yield


def _private(owner_name: str, name: str) -> tuple[Any, Any]:
    """The module or class that holds a name, and the name's value."""
    try:
        return (owner := pkgutil.resolve_name(owner_name)), getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"{owner_name.replace(':', '.')}.{name}") from error


def _unsupported(missing: str) -> UserError:
    return UserError(
        f"Ray {ray.__version__} has no {missing}, which drl needs to confine a local Ray to this machine. "
        f"Install the Ray that drl's sweep extra names, or start Ray yourself and add {option('address', 'auto')}."
    )


@contextmanager
def _replaced(owner_name: str, name: str, replacement: Any) -> Iterator[None]:
    owner, original = _private(owner_name, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in variables.items():
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                undo.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield
