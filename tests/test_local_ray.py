"""What drl changes in Ray to start it locally. `ray.init` is a mock here: test_sweeps.py runs the real one."""

import os
import sys
from ipaddress import ip_address
from unittest.mock import patch

import pytest
import ray
from ray._private import node, ray_constants, services
from support import ROOT

import drl
from drl.sweeps import cluster


def rays_state():
    return ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server, dict(os.environ)


def test_ray_is_changed_only_while_it_starts(monkeypatch):
    def init(address, **options):
        assert ip_address(services.get_node_ip_address()).is_loopback
        assert node.Node.start_api_server(None, include_dashboard=False, raise_on_failure=False) is None
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0"

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: pytest.fail("Ray sought a route"))
    before = rays_state()
    with patch("ray.init", side_effect=init) as started, cluster.connected(None, []):
        assert (started.call_count, rays_state()) == (1, before)
    with patch("ray.init", side_effect=OSError), pytest.raises(OSError), cluster.connected(None, []):
        pass
    assert rays_state() == before


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ray_constants, "ENABLE_RAY_CLUSTER"),
        (ray_constants, "ENABLE_RAY_CLUSTERS_ENV_VAR"),
        (node.Node, "start_api_server"),
        (node, "Node"),
        (sys.modules, "ray._private.node"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_name_that_has_moved_stops_a_local_start_but_not_joining(owner, name, monkeypatch):
    if owner is sys.modules:
        monkeypatch.setitem(owner, name, None)
    else:
        monkeypatch.delattr(owner, name)
    environment = dict(os.environ)
    with patch("ray.init") as init, patch("ray.shutdown"):
        refusal = pytest.raises(drl.UserError, match=rf"Ray {ray.__version__} has no .*{name}.*address")
        with refusal, cluster.connected(None, []):
            pass
        assert (init.call_count, dict(os.environ)) == (0, environment)
        with cluster.connected("127.0.0.1:6379", []):
            assert init.call_args.args == ("127.0.0.1:6379",)


def test_a_ray_without_the_memory_keyword_is_refused():
    with (
        patch("ray.init", side_effect=RuntimeError("Unknown keyword argument(s): _memory")),
        pytest.raises(drl.UserError, match="has no keyword _memory"),
        cluster.connected(None, []),
    ):
        pass


def test_the_package_uses_no_mocks_and_one_module_names_rays_private_parts():
    sources = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "drl").rglob("*.py")}
    assert [name for name, text in sources.items() if "unittest" in text] == []
    assert [name for name, text in sources.items() if "ray._private" in text] == ["local_ray.py"]
