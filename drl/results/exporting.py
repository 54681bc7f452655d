"""`drl export`: a policy as an ONNX file that needs neither drl nor PyTorch."""

import copy
import io
import logging
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from drl import api
from drl.core.errors import UserError
from drl.core.extras import require_extra
from drl.core.files import write_atomically
from drl.results.deployed import Deployed
from drl.run.folder import output_path
from drl.run.policy import Policy

if TYPE_CHECKING:
    from onnx import ModelProto

_OPSET = 18
_TRACED_BATCH = 2  # a size of 1 would be taken for a constant


def export(
    policy: Policy | str | os.PathLike[str], out: str | os.PathLike[str], *, imports: Collection[str] = ()
) -> Path:
    """Writes the best action and its value as a function of a batch of observations."""
    require_extra("export", "onnx", "onnxscript")
    path = output_path(out)
    if path.suffix.lower() != ".onnx":
        raise UserError(f"An exported policy's name must end in .onnx, and {path.name} does not.")
    policy = policy if isinstance(policy, Policy) else api.load(policy, imports=imports)
    model = _trace(policy)
    _forget_origins(model)
    if any(given.name == "mask" for given in model.graph.input):
        _make_mask_optional(model, policy.spaces.num_actions)
    for key in ("env", "protocol", "algorithm"):
        model.metadata_props.add(key=key, value=getattr(policy.config, key))
    write_atomically(path, model.SerializeToString())
    return path


def _trace(policy: Policy) -> "ModelProto":
    module = Deployed(copy.deepcopy(policy)).cpu().eval()
    parts = [
        torch.from_numpy(np.stack([np.asarray(part.sample(), part.dtype)] * _TRACED_BATCH))
        for part in copy.deepcopy(module.parts).values()
    ]
    masked = not (policy.spaces.continuous or policy.is_random or policy.config.protocol != "none")
    mask = torch.ones(_TRACED_BATCH, policy.spaces.num_actions, dtype=torch.bool) if masked else None
    batch = {0: torch.export.Dim("batch")}
    unfit = UserError(
        f"The network {policy.config.network} cannot be exported for any batch size. Its forward must not branch on a "
        "tensor, or take len() of one: use x.shape[0]."
    )
    try:
        with _quietly():
            program = torch.onnx.export(
                module,
                (parts, mask),
                input_names=[*module.parts, *["mask"] * masked],
                output_names=list(module(parts, mask)),
                dynamic_shapes=([batch] * len(parts), batch if masked else None),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise unfit from error
    assert program is not None
    model = program.model_proto
    if not (traced_name := model.graph.input[0].type.tensor_type.shape.dim[0].dim_param):
        raise unfit
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == traced_name:
                axis.dim_param = "batch"
    return model


def _make_mask_optional(model: "ModelProto", num_actions: int) -> None:
    """An input with an initialiser may be left out. This one's single row then serves the whole batch."""
    from onnx import numpy_helper

    model.graph.initializer.append(numpy_helper.from_array(np.ones((1, num_actions), bool), "mask"))
    model.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "masks"


def _forget_origins(model: "ModelProto") -> None:
    """PyTorch notes each node's stack trace, with the paths of the machine that exported it."""
    graph = model.graph
    holders: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for holder in holders:
        holder.ClearField("metadata_props")


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
