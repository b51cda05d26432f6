"""Find a model's output, and the logits behind it."""

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.importer import Imported


def find_output(model: Imported, name: str | None) -> tuple[str, Tensor]:
    """The floating-point tensor of this name, or else the model's first such output."""
    if name is None:
        name = next((name for name, tensor in model.outputs.items() if tensor.is_float), None)
    if name is None:
        raise InputError("the model has no floating-point output", remedy="Name a tensor with `of`")
    tensor = model.outputs.get(name, model.tensors.get(name))
    if tensor is None:
        raise InputError(f"the model has no tensor {name!r}", remedy=suggest(name, model.tensors))
    if not tensor.is_float:
        raise InputError(f"{name!r} is not floating-point, so it has no gradient")
    return name, tensor
