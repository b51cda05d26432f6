"""`to-float32`."""

from onnx_ops.cli.common import LoadOn, Model, Output, about, say, write_model


def to_float32(model: Model, output: Output, provider: LoadOn = None) -> None:
    """Convert a float16 or bfloat16 model to float32, so that it can be differentiated."""
    from onnx_ops.graph.files.models import refuse_overwrite
    from onnx_ops.graph.files.precision import to_float32_ir

    refuse_overwrite(output, model)
    with about(model):
        result = to_float32_ir(model)
    write_model(result, output, provider)
    say(f"Wrote {output}")
