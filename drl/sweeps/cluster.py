"""Connecting a sweep to Ray: to a cluster, or to a Ray of its own on this machine."""

import logging
import signal
import site
import socket
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ray

from drl.core.errors import UserError
from drl.core.spelling import option
from drl.sweeps import local_ray

_CONNECT_SECONDS = 5


@contextmanager
def connected(address: str | None, imports: Collection[str]) -> Iterator[None]:
    if ray.is_initialized():
        raise UserError("A sweep connects to Ray itself. Call ray.shutdown() first, and pass the cluster's address.")
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        usual = signal.getsignal(signal.SIGTERM)
        if address is None:
            local_ray.start()
        else:
            code = _own_code(imports)  # Ray's nodes fail on an empty list
            with _explained(address):
                ray.init(address, runtime_env={"py_modules": code} if code else None, logging_level=logging.ERROR)
        if threading.current_thread() is threading.main_thread():  # Ray has put in a handler of its own
            signal.signal(signal.SIGTERM, usual)
        yield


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
