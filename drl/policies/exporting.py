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
from torch import Tensor

from drl.core.errors import UserError
from drl.core.extras import require_extra
from drl.policies.deployed import Deployed
from drl.policies.policy import Policy
from drl.storage.files import write_atomically
from drl.storage.folder import output_path

if TYPE_CHECKING:
    from onnx import ModelProto

_OPSET = 18
_TRACED_BATCH = 2  # a size of 1 would be taken for a constant
_CHECKED_BATCH = 3


def export(
    policy: Policy | str | os.PathLike[str], out: str | os.PathLike[str], *, imports: Collection[str] = ()
) -> Path:
    """Writes a policy as an ONNX graph from a batch of observations to the best actions and their values.

    It needs the `export` extra, and returns the file's path.

    Args:
        policy: A `Policy`, a `Run`, a run's folder or a .safetensors file.
        out: The .onnx file to write.
        imports: As in `load`.
    """
    require_extra("export", "onnx", "onnxscript")
    path = output_path(out)
    if path.suffix.lower() != ".onnx":
        raise UserError(f"An exported policy's name must end in .onnx, and {path.name} does not.")
    policy = policy if isinstance(policy, Policy) else Policy.load(policy, imports=imports)
    module = Deployed(copy.deepcopy(policy)).cpu().eval()
    model = _trace(module, policy)
    _forget_origins(model)
    if module.mask_size:
        _make_mask_optional(model, module.mask_size)
    # A failure at the traced size too would be a limit of ONNX's evaluator, or a network that draws random numbers.
    if not _agrees(model, module, _CHECKED_BATCH) and _agrees(model, module, _TRACED_BATCH):
        raise _unfit(policy)
    for key in ("env", "protocol", "algorithm"):
        model.metadata_props.add(key=key, value=getattr(policy.config, key))
    write_atomically(path, model.SerializeToString())
    return path


def _unfit(policy: Policy) -> UserError:
    return UserError(
        f"The network {policy.config.network} cannot be exported for any batch size. Its forward must not branch on a "
        "tensor, or take len() of one: use x.shape[0]."
    )


def _sample_inputs(module: Deployed, size: int) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    """The observation's parts, a state, and a mask that allows all."""
    batch = []
    for part in copy.deepcopy(module.parts).values():
        part.seed(0)
        batch.append(torch.from_numpy(np.stack([np.asarray(part.sample(), part.dtype) for _ in range(size)])))
    # A space's bounds may be the largest floats, at which any rounding would show.
    parts = [part.clamp(-10, 10) if part.is_floating_point() else part for part in batch]
    width = module.network.state_size
    state = torch.linspace(-1, 1, size * width).view(size, width) if width else None
    return parts, state, torch.ones(size, module.mask_size, dtype=torch.bool) if module.mask_size else None


def _agrees(model: "ModelProto", module: Deployed, size: int) -> bool:
    """Whether the graph gives the module's outputs. ONNX's own evaluator runs it, since onnxruntime has telemetry."""
    from onnx.reference import ReferenceEvaluator

    parts, state, mask = _sample_inputs(module, size)
    inputs = {name: part.numpy() for name, part in zip(module.parts, parts, strict=True)}
    inputs |= {} if state is None else {"state": state.numpy()}
    try:
        with _quietly(), torch.no_grad():
            expected = [output.numpy() for output in module(parts, state, mask).values()]
            computed = ReferenceEvaluator(model).run(None, inputs)
    except (RuntimeError, ValueError, TypeError, IndexError):  # its operators are NumPy, and fail as NumPy does
        return False
    return all(
        ours.shape == np.shape(theirs)
        # Rounding may break a tie between discrete actions the other way.
        and (ours.dtype.kind != "f" or np.allclose(theirs, ours, rtol=0, atol=1e-3 * np.abs(ours).max()))
        for ours, theirs in zip(expected, computed, strict=True)
    )


def _trace(module: Deployed, policy: Policy) -> "ModelProto":
    parts, state, mask = _sample_inputs(module, _TRACED_BATCH)
    masked, batch = mask is not None, {0: torch.export.Dim("batch")}
    try:
        with _quietly():
            program = torch.onnx.export(
                module,
                (parts, state, mask),
                input_names=[*module.parts, *["state"] * (state is not None), *["mask"] * masked],
                # An output cannot have the name of an input.
                output_names=["next_state" if name == "state" else name for name in module(parts, state, mask)],
                dynamic_shapes=([batch] * len(parts), None if state is None else batch, batch if masked else None),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _unfit(policy) from error
    assert program is not None
    model = program.model_proto
    if not (traced_name := model.graph.input[0].type.tensor_type.shape.dim[0].dim_param):
        raise _unfit(policy)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == traced_name:
                axis.dim_param = "batch"
    return model


def _make_mask_optional(model: "ModelProto", flags: int) -> None:
    """An input with an initialiser may be left out. This one's single row then serves the whole batch.

    The row is repeated before anything else sees it, because the traced graph may read the batch's size off the mask.
    """
    from onnx import helper, numpy_helper

    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.ones((1, flags), bool), "mask"))
    graph.initializer.append(numpy_helper.from_array(np.array([flags], np.int64), "mask.columns"))
    graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "masks"
    for node in graph.node:
        node.input[:] = ["mask.repeated" if name == "mask" else name for name in node.input]
    repeating = [
        helper.make_node("Shape", [graph.input[0].name], ["mask.rows"], end=1),
        helper.make_node("Concat", ["mask.rows", "mask.columns"], ["mask.shape"], axis=0),
        helper.make_node("Expand", ["mask", "mask.shape"], ["mask.repeated"]),
    ]
    for place, node in enumerate(repeating):
        graph.node.insert(place, node)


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
