import json

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnx_ops
from onnx_ops import InputError, graph
from onnx_ops.graph import op

RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


IMAGES, KERNEL = random(4, 3, 6, 6), random(32, 3, 1, 1)
FEATURES = np.maximum(np.einsum("oi,nihw->nohw", KERNEL[..., 0, 0], IMAGES), 0).mean((2, 3))
TABLE, IDS = random(10, 6), RNG.integers(10, size=(3, 5))
MASK = np.int64([[1] * 5, [1, 1, 0, 0, 0], [0] * 5])


def old(*shape):
    return graph.weight(f"old_{len(shape)}", random(*shape))


ENDINGS = {
    "gemm": lambda maps: op.Gemm(maps.mean((2, 3)), old(7, 32), old(7), transB=1),
    "matmul": lambda maps: op.Softmax(maps.mean((2, 3)) @ old(32, 7) + old(7)),
    "conv": lambda maps: op.Flatten(op.Conv(op.GlobalAveragePool(maps), old(7, 32, 1, 1), old(7))),
    "conv, then pool": lambda maps: op.Conv(maps, old(7, 32, 1, 1)).mean((2, 3)),
    "features": lambda maps: maps.mean((2, 3)),
    "feature map": lambda maps: maps,
    "channels last": lambda maps: maps.transpose(0, 2, 3, 1),
}


def classifier(ending):
    x = graph.input("x", np.float32, ["n", 3, 6, 6])
    maps = op.Relu(op.Conv(x, graph.weight("kernel", KERNEL)))
    return graph.build([x], {"logits": ENDINGS[ending](maps)})


def features_read(model, feeds):
    """What the head gets, as a head of the identity returns it."""
    width = next(
        x.dims[1]
        for x in onnx_ops.replace_head(model, 1).graph.initializer
        if x.name == "head.weight"
    )
    result = onnx_ops.replace_head(model, width)
    onnx.checker.check_model(result, full_check=True)
    (weight,) = (x for x in result.graph.initializer if x.name == "head.weight")
    weight.raw_data = np.eye(width, dtype=np.float32).tobytes()
    assert not [x.name for x in result.graph.initializer if x.name.startswith("old")]
    (logits,) = onnx_ops.session(result).run(None, feeds)
    assert logits.dtype == np.float32
    return logits


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_head_reads_the_features(ending):
    np.testing.assert_allclose(
        features_read(classifier(ending), {"x": IMAGES}), FEATURES, atol=1e-5
    )


def static(path, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": IMAGES}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        path, path, Reader(), activation_type=quantization.QuantType.QUInt8, **options
    )


def packed(path, make):
    quantiser = make(onnx.load(path))
    quantiser.process()
    onnx.save(quantiser.model.model, path)


CONVERTERS = {
    "float16": lambda p: onnx.save(convert_float_to_float16(onnx.load(p), keep_io_types=True), p),
    "dynamic": lambda p: quantization.quantize_dynamic(
        p, p, weight_type=quantization.QuantType.QUInt8
    ),
    "qdq": static,
    "qoperator": lambda p: static(p, quant_format=quantization.QuantFormat.QOperator),
    "4 bits": lambda p: packed(p, lambda model: MatMulNBitsQuantizer(model, block_size=16)),
    "bnb4": lambda p: packed(p, lambda model: MatMulBnb4Quantizer(model, 1, 16)),
}


@pytest.mark.parametrize("ending", ["gemm", "matmul", "conv"])
@pytest.mark.parametrize("form", CONVERTERS)
def test_quantised_layers_give_way_too(form, ending, tmp_path):
    onnx_ops.save(classifier(ending), path := tmp_path / "model.onnx")
    CONVERTERS[form](path)
    np.testing.assert_allclose(features_read(path, {"x": IMAGES}), FEATURES, atol=0.05)


def encoder(opset, mask="attention_mask"):
    return onnx.parser.parse_model(f"""
        <ir_version: {3 if opset < 9 else 8}, opset_import: ["" : {opset}]>
        encoder (int64[batch, time] ids, int64[batch, time] {mask}) => (float[batch, time, 6] y) {{
            table = Constant<value = float[10, 6] {{{", ".join(map(str, TABLE.ravel()))}}}>()
            y = Gather(table, ids)
        }}""")


@pytest.mark.parametrize("opset", [8, 11, 13, 18])
def test_an_encoder_is_averaged_under_its_mask(opset):
    found = features_read(encoder(opset), {"ids": IDS, "attention_mask": MASK})
    expected = [TABLE[IDS[0]].mean(0), TABLE[IDS[1, :2]].mean(0), np.zeros(6)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_mask_of_samples_covers_fewer_frames():
    sound = graph.input("sound", np.float32, ["batch", "samples"])
    mask = graph.input("attention_mask", np.int64, ["batch", "samples"])
    model = graph.build([sound, mask], {"frames": op.Reshape(sound, [0, -1, 4])})
    given = random(1, 12)
    found = features_read(model, {"sound": given, "attention_mask": np.int64([[1] * 8 + [0] * 4])})
    np.testing.assert_allclose(found[0], given[0, :8].reshape(2, 4).mean(0), atol=1e-6)


def test_a_mask_of_unknown_sense_gets_a_warning():
    with pytest.warns(UserWarning, match="'padding_mask'"):
        onnx_ops.replace_head(encoder(18, "padding_mask"), 2)


def test_a_new_head_trains_and_can_be_replaced_again():
    model = onnx_ops.replace_head(onnx_ops.replace_head(classifier("matmul"), 9), ["cat", "écu"])
    assert json.loads({x.key: x.value for x in model.metadata_props}["labels"]) == ["cat", "écu"]
    assert set(onnx_ops.parameters(model)) == {"kernel", "head.weight", "head.bias"}
    trainer = onnx_ops.Trainer(model, loss="cross-entropy", wrt="head.*", lr=0.1)
    batch = {"x": IMAGES, "labels": np.int64([0, 1, 1, 0])}
    for _ in range(60):
        trainer.step(batch)
    (logits,) = onnx_ops.session(trainer.to_proto()).run(["logits"], {"x": IMAGES})
    assert logits.argmax(1).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("classes", "message"),
    [(0, "from 1 to"), ([], "list of names"), ("cat", "list of names"), (["a", "a"], "twice")],
)
def test_bad_classes_get_a_message(classes, message):
    with pytest.raises(InputError, match=message):
        onnx_ops.replace_head(classifier("gemm"), classes)


def test_a_length_named_n_behind_a_fixed_batch_is_pooled():
    x = graph.input("x", np.float32, [1, "n", 4])
    model = onnx_ops.replace_head(graph.build([x], {"last_hidden_state": op.Tanh(x)}), 3)
    assert onnx_ops.session(model).run(["logits"], {"x": random(1, 5, 4)})[0].shape == (1, 3)
