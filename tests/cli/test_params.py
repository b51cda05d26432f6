import onnx

from tests.training.test_shared_weights import language_model, norms


def test_each_decision_has_its_reason(cli):
    model = language_model()
    model.graph.node[1].name = "/head/MatMul"
    model.graph.initializer.add(name="unread", data_type=1, dims=[2], float_data=[0.3, 0.4])
    onnx.save(model, "tied.onnx")
    assert [" ".join(row.split()) for row in cli("params", "tied.onnx").out.splitlines()] == [
        "Weight Shape Elements Reason Also named",
        "e.weight [6, 4] 24 it is an embedding head.weight, onnx::MatMul_9",
        "Left out Shape Elements Reason Also named",
        "onnx::MatMul_9 [4, 6] 24 it is a copy of 'e.weight', and follows it",
        "unread [2] 2 no gradient of an output reaches it",
        "1 weights, 24 elements",
    ]


def test_a_merged_weight_is_marked(cli):
    onnx.save(norms(), "merged.onnx")
    rows = cli("params", "merged.onnx").out.splitlines()
    assert [row.split()[0] for row in rows if "with an equal tensor" in row] == [
        "b.weight",
        "c.weight",
    ]
