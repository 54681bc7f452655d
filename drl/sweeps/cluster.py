"""Starting Ray, or joining a cluster, with nothing sent to anyone else."""

import logging
import os
import signal
import site
import socket
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants

from drl.core.errors import UserError
from drl.core.spelling import option
from drl.runtime import machine

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 100 * 2**20  # a local sweep passes only settings through it, and replays need the memory


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray processes that start within this listen on loopback, and contact nothing beyond it.

    Ray has a public switch for neither. With its cluster mode on, it finds its address by a route to 8.8.8.8 and
    listens on every interface. Its API server asks three clouds' metadata services where it is, even with the
    dashboard and usage reporting off. A sweep has no use for that server.
    """
    with (
        patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextmanager
def connected(address: str | None, imports: Collection[str]) -> Iterator[None]:
    if ray.is_initialized():
        raise UserError("A sweep connects to Ray itself. Call ray.shutdown() first, and pass the cluster's address.")
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        usual = signal.getsignal(signal.SIGTERM)
        if address is None:
            stack.enter_context(loopback_only())
            _start_locally()
        else:
            code = _own_code(imports)  # Ray's nodes fail on an empty list
            with _explained(address):
                ray.init(address, runtime_env={"py_modules": code} if code else None, logging_level=logging.ERROR)
        if threading.current_thread() is threading.main_thread():  # Ray has put in a handler of its own
            signal.signal(signal.SIGTERM, usual)
        yield


def _start_locally() -> None:
    # At Ray's usual low priority, runs all but stop beside any other busy process.
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), RAY_worker_niceness="0"):
        ray.init(
            "local",
            num_cpus=machine.usable_cores(),
            resources={"TPU": 0},  # if it found one, Ray would ask a metadata service about it
            object_store_memory=_OBJECT_STORE_BYTES,
            _memory=machine.free_host_bytes(),  # unlike Ray's own figure, it heeds the limit of a SLURM job
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def require_reachable(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    if address != "auto":
        with _explained(address):
            parts = urlsplit(f"//{address}")
            if parts.port is None:
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UserError(
            f"Cannot join a Ray cluster at {address}: {reason}. "
            f"Run this on one of the cluster's nodes, with {option('address', 'auto')} or the head's HOST:PORT."
        ) from error


def _own_code(imports: Collection[str]) -> list[str]:
    """These modules, and those that they loaded from beside them. Installed ones are left to each node."""
    places = {
        name: Path(place).resolve()
        for name, module in list(sys.modules.items())
        if "." not in name and name not in ("drl", "__main__", "__mp_main__")
        if (spec := getattr(module, "__spec__", None)) and (spec.has_location or spec.submodule_search_locations)
        for place in list(spec.submodule_search_locations or [spec.origin])[:1]
    }
    roots = {places[top].parent for name in imports if (top := name.partition(".")[0]) in places}
    installed = {Path(path).resolve() for path in (*site.getsitepackages(), site.getusersitepackages())}
    return sorted({str(place) for place in places.values() if place.parent in roots - installed})
