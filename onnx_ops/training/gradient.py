"""The gradient graph of a model."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnx_ops.autodiff.gradient import collector_paused, gradient_model
from onnx_ops.errors import InputError
from onnx_ops.graph.files.models import ModelLike, to_proto
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.reading.half import read_widened, with_interface
from onnx_ops.graph.reading.inclusion import ModelTensors
from onnx_ops.graph.substitute import transform
from onnx_ops.training.adapt.masters import with_masters
from onnx_ops.training.forward_graph import ForwardGraph, LossLike
from onnx_ops.training.losses.outputs import find_output
from onnx_ops.training.losses.reading.evidence import Survey
from onnx_ops.training.losses.reading.probes import probe_of, with_probes
from onnx_ops.training.losses.reading.scores import may_be_bypassed
from onnx_ops.training.modes import in_training
from onnx_ops.training.weights.parameters import (
    Patterns,
    as_patterns,
    float_results,
    select,
    weights_behind,
)

Names = str | Sequence[str] | None


def gradient(
    model: ModelLike, of: Names = None, wrt: Patterns = None, *, loss: LossLike | None = None
) -> onnx.ModelProto:
    """The model, with the input `<of>_grad` and an output `<name>_grad` for each of `wrt`.

    Args:
        model: A path, a `ModelProto` or an `onnx_ir.Model`.
        of: The tensor to differentiate, by default the first float output. With a list of them,
            each gets a cotangent, and their gradients are summed.
        wrt: Names or glob patterns of weights, inputs or inner values. By default, all weights.
        loss: A name, a `Loss` or a function of the model's tensors. The file then takes the loss's
            inputs instead of a cotangent, and returns `loss` and each term as `loss/<name>`.
    """
    return to_proto(gradient_ir(model, of, wrt, loss=loss))


@collector_paused()
def gradient_ir(
    model: ModelLike, of: Names = None, wrt: Patterns = None, *, loss: LossLike | None = None
) -> ir.Model:
    """As `gradient`, but weights are read only when the result is saved, so any size works."""
    names, (imported, _) = _listed(of), with_masters(read_widened(model), as_patterns(wrt))
    if loss is None:
        targets = dict(find_output(ModelTensors(imported), name) for name in names)
        inputs, outputs, tensors = imported.inputs, imported.outputs | targets, imported.tensors
        weights = weights_behind([*float_results(imported), *targets.values()], tensors)
        chosen = select(tensors, weights, wrt, [*targets.values()])
        copy = transform([*outputs.values(), *chosen.values()], {}, in_training)
        metadata = dict(imported.source.metadata_props)
    else:
        if len(names) > 1:
            raise InputError("a built-in loss reads one tensor", remedy="Make the loss a function")
        forward = ForwardGraph({"": imported}, loss, names[0])
        if probed := _bypassed(forward, wrt):
            imported = with_probes(imported, probed)
            forward = ForwardGraph({"": imported}, loss, names[0])
        targets, metadata = {"loss": forward.objective.value}, forward.metadata
        # A loss that supplies some inputs itself leaves the model's outputs without theirs.
        own = imported.outputs if forward.objective.predictions is None else {}
        inputs, outputs = forward.inputs(all_of_the_models=True), own | forward.reports
        probes = {name: _probe(imported.tensors[name]) for name in probed}
        chosen = select(forward.tensors | probes, forward.weights, wrt, [*targets.values()])
        outputs |= {name: imported.tensors[name] for name in probed}
        copy = forward.transform([*outputs.values(), *chosen.values()], {}, in_training)
    result = gradient_model(
        inputs,
        {name: copy(tensor) for name, tensor in outputs.items()},
        list(targets),
        {name: copy(tensor) for name, tensor in chosen.items()},
        is_loss=loss is not None,
        opset=imported.opset,
        ir_version=imported.source.ir_version,
        metadata=metadata,
    )
    return with_interface(result, imported.half_types)


def _bypassed(forward: ForwardGraph, wrt: Patterns) -> list[str]:
    """The model's tensors among `wrt` that the loss may compute around."""
    if wrt is None:
        return []
    chosen = select(forward.tensors, forward.weights, wrt, [*forward.tensors.values()])
    own, survey = forward.models[""].tensors, Survey()
    return [name for name, x in chosen.items() if name in own and may_be_bypassed(x, survey)]


def _probe(probed: Tensor) -> Tensor:
    probe = probe_of(probed)
    assert probe is not None
    return probe


def _listed(of: Names) -> Sequence[str | None]:
    if of is None or isinstance(of, str):
        return [of]
    if not isinstance(of, Sequence) or not of or not all(isinstance(name, str) for name in of):
        raise InputError(f"`of` takes a name or a list of names, not {of!r}")
    if repeated := [name for name in of if of.count(name) > 1]:
        raise InputError(f"`of` names {repeated[0]!r} twice")
    return of
