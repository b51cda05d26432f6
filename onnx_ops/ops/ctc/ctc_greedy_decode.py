"""ctc_greedy_decode, and the guards and sampler that it shares with the beam search."""

from onnx_ops.errors import GraphError
from onnx_ops.graph import Tensor, as_tensor, guarded, op
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.ctc.ctc_align import collapse, ctc_align
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged

DECODER_INPUTS = {"logits": "float[T,B,C]", "logits_lengths": "int64[B]"}


@operator(inputs=DECODER_INPUTS, outputs={"tokens": "int64[B,T]", "token_lengths": "int64[B]"})
def ctc_greedy_decode(
    logits: Array, logits_lengths: Array, *, blank: int = 0
) -> tuple[Array, Array]:
    """The tokens of the likeliest CTC path, padded with -1. Ties go to the lowest class.

    Probabilities and log-probabilities serve as well as logits.
    """
    tokens, lengths = ctc_align.function(
        logits.argmax(2).T, logits_lengths, blank=blank, padding_value=-1
    )
    return tokens, lengths[:, 0]


@ctc_greedy_decode.graph
def _graph(logits: Tensor, logits_lengths: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    classes = op.ArgMax(logits, axis=2, keepdims=0).swapaxes(0, 1)
    tokens, lengths = collapse(classes, logits_lengths, blank, True, -1)
    return tokens, lengths.squeeze(1)


@ctc_greedy_decode.guards
def check_frames(logits: Tensor, logits_lengths: Tensor, blank: int) -> dict[str, Tensor]:
    no_class = as_tensor(logits.size(2)) <= blank
    if blank < 0 or (isinstance(logits.shape[2], int) and logits.shape[2] <= blank):
        raise GraphError(f"blank is {blank}, which is not one of the classes")
    lengths = ragged.checked_lengths(logits_lengths, logits.size(0), "logits_lengths")
    return {"logits_lengths": guarded(lengths, no_class, "blank must be one of the classes")}


@ctc_greedy_decode.sampler
def sample_frames(draw: Draw, blank: int) -> dict[str, Array]:
    draw.sizes["C"] = max(draw.sizes["C"], blank + 1, 2)
    frames = draw.sizes["T"]
    return {"logits_lengths": draw.rng.integers(frames // 2, frames + 1, draw.sizes["B"])}
