"""The operators. Call one on tensors to add it to a graph; docs/operators.md is the reference."""

from onnx_ops.ops.definition import OPERATORS as OPERATORS
from onnx_ops.ops.definition import Operator as Operator
from onnx_ops.ops.log_softmax import log_softmax as log_softmax
from onnx_ops.ops.log_softmax import log_softmax_grad as log_softmax_grad
from onnx_ops.ops.sampling import Draw as Draw
from onnx_ops.ops.warpctc import warpctc as warpctc
from onnx_ops.ops.warpctc import warpctc_grad as warpctc_grad
from onnx_ops.ops.warpctc import warpctc_ragged as warpctc_ragged
from onnx_ops.ops.warpctc import warpctc_ragged_grad as warpctc_ragged_grad
