"""A PyTorch that has lost a private name which the tape uses still trains, eagerly and to the same result."""

import sys

import pytest
import torch
from support import assert_same_state, python, train

from drl.runtime import capture, tape


def test_drl_imports_and_trains_without_the_private_names():
    done = python("""
import torch.utils._python_dispatch, torch.utils._pytree, torch.autograd.graph, torch.nn.utils
del torch.utils._python_dispatch.TorchDispatchMode, torch.utils._pytree.tree_map_only
del torch.autograd.graph._engine_run_backward
from support import train
train(steps=200, out="eager")
""")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Small networks train eagerly") == 1
    assert_same_state("eager", train(steps=200))


@pytest.mark.parametrize("name", ["_schema", "_op"])
def test_a_lost_attribute_of_operators_is_found_before_any_update(name, monkeypatch, caplog, request):
    def lost(operator):
        raise AttributeError(name)

    request.addfinalizer(capture._tape_class.cache_clear)
    capture._tape_class.cache_clear()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, tape.__name__)
        patch.setattr(torch._ops.OpOverload, name, property(lost, lambda operator, value: None), raising=False)
        assert capture.Capturer(torch.device("cpu")).runner is capture._Eager
    assert "does not work with PyTorch" in caplog.text
    capture._tape_class.cache_clear()
    assert capture.Capturer(torch.device("cpu")).runner is capture._Taped
