"""The guards and the sampler that operators on `x[N, ...]` with `offsets[B + 1]` share."""

from onnx_ops.errors import GraphError
from onnx_ops.graph import Tensor
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged


def check_row_rank(x: Tensor) -> None:
    if x.rank < 2:
        raise GraphError("x must have a rank of at least 2", remedy="Give it the shape [N,1]")


def check_offsets(x: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    return {"offsets": ragged.checked_offsets(offsets, x.size(0))}


def check_grad_offsets(out_grad: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    """For a gradient whose cotangent has the input's rows."""
    return check_offsets(out_grad, offsets)


def sample_offsets(draw: Draw) -> dict[str, Array]:
    draw.sizes["N"] += draw.sizes["B"]  # so that most sequences have several rows
    return {"offsets": draw.offsets(draw.sizes["B"], draw.sizes["N"])}
