import os
from pathlib import Path

import pytest
import stand_in
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# Tests run side by side, and several threads in each would only fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reports its use by default
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parent.parent)])


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stand_in_cuda(monkeypatch):
    stand_in.install(monkeypatch)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
