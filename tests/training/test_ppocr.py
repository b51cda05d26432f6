import numpy as np
import onnx
import pytest

from onnx_ops import InputError
from tests.training.models import noise, parse, run

Image = pytest.importorskip("PIL.Image")

from export import ppocr  # noqa: E402
from export.text_lines import Batcher, class_ids, read_lines, read_rows  # noqa: E402

IDS = class_ids(["a", "b", "\u3000"], 5)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my scans").mkdir()
    Image.new("RGB", (30, 10), "red").save(tmp_path / "my scans/é 1.png")
    Image.new("RGBA", (10, 10)).save(tmp_path / "clear.png")
    return tmp_path


def test_the_dictionary_leaves_out_the_blank_and_the_space(tmp_path):
    (tmp_path / "dict.txt").write_bytes("\ufeffa\r\n\u3000\r\n\u2028\r\n\r\n".encode())
    rows = read_rows(tmp_path / "dict.txt")
    assert class_ids(rows, 5) == {"a": 1, "\u3000": 2, "\u2028": 3, " ": 4}
    assert " " not in class_ids(rows, 4)
    with pytest.raises(InputError, match="3 characters, but the model 9 classes"):
        class_ids(rows, 9)


@pytest.mark.parametrize(
    "text",
    [
        "my scans/é 1.png\ta b\u3000\nclear.png\t\n",
        "\ufeffmy scans\\é 1.png\ta b\u3000\r\n\r\n \t\r\nclear.png\t",
        "\nmy scans/é 1.png \ta b\u3000\t\t\rclear.png\t\r",
    ],
)
def test_label_lists_as_people_save_them(folder, text):
    (folder / "list.txt").write_bytes(text.encode())
    lines = read_lines(folder / "list.txt", IDS)
    assert [(x.image.name, x.label) for x in lines] == [
        ("é 1.png", [1, 4, 2, 3]),
        ("clear.png", []),
    ]


def test_an_accent_may_be_written_apart(folder):
    (folder / "list.txt").write_text("clear.png\te\u0301", "utf-8")
    assert read_lines(folder / "list.txt", {"\u00e9": 1})[0].label == [1]


def test_every_bad_row_is_reported_with_its_number(folder):
    (folder / "cut.png").write_bytes((folder / "my scans/é 1.png").read_bytes()[:50])
    (folder / "list.txt").write_text(
        "clear.png\ta\n\ngone.png\ta\nclear.png\ta\x1b\nclear.png a\ncut.png\tb"
    )
    with pytest.raises(InputError) as caught:
        read_lines(folder / "list.txt", IDS)
    causes = ["gone.png", "no '\\x1b' (U+001B)", "no tab", "damaged"]
    for number, (row, cause) in enumerate(
        zip(str(caught.value).split("\n"), causes, strict=True), 3
    ):
        assert f"list.txt, line {number}:" in row
        assert cause in row


def test_batches_are_sorted_scaled_and_padded(folder):
    (folder / "list.txt").write_text("my scans/é 1.png\tab\nclear.png\tb", "utf-8")
    (batch,) = Batcher("x", 3, 8, None, 2).in_order(read_lines(folder / "list.txt", IDS))
    assert batch["x"].shape == (2, 3, 8, 24)
    assert batch["x"][0, :, 0, [0, 8]].tolist() == [[1, 1, 1], [0, 0, 0]]
    assert batch["x"][1, :, 0, 23].tolist() == [-1, -1, 1]
    assert batch["labels"].tolist() == [[2, 0], [1, 2]]


def tiny_recogniser():
    """One frame for every four columns."""
    model = parse(
        """g (float[N,3,4,W] x) => (float[N,T,4] y) {
            c = Conv<strides=[4,4]>(x, k, b)
            s = Squeeze<axes=[2]>(c)
            t = Transpose<perm=[0,2,1]>(s)
            y = Softmax<axis=2>(t)
        }""",
        opset=12,
        k=noise(0, 4, 3, 4, 4) / 50,
        b=np.float32([2, 0, 0, 0]),
    )
    model.metadata_props.add(key="character", value="r\ng")
    return model


def test_the_recipe_learns_and_keeps_its_input(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(tiny_recogniser(), "model.onnx")
    colours, texts = {"r": [255, 0, 0], "g": [0, 255, 0], "-": [0, 0, 0]}, ["rr", "gg", "rg", "grr"]
    for text in texts:
        pixels = np.uint8([[colours[c] for c in "-".join(text)]]).repeat(4, 0).repeat(4, 1)
        Image.fromarray(pixels).save(f"{text}.png")
    (tmp_path / "list.txt").write_text("".join(f"{text}.png\t{text}\n" for text in texts))
    options = "--steps 100 --lr 0.1 --batch-size 1 --threads 1"
    arguments = f"model.onnx --train list.txt --test list.txt {options} -o".split()
    assert ppocr.main([*arguments, "model.onnx"]) == 2
    assert ppocr.main([*arguments, "tuned.onnx"]) == 0
    printed = capsys.readouterr().out
    assert "before: 100.00%" in printed
    assert "after: 0.00%" in printed
    x = np.float32(pixels[None, :, :, ::-1]).transpose(0, 3, 1, 2) / 127.5 - 1
    assert run("tuned.onnx", {"x": x})["y"].argmax(2).tolist() == [[2, 0, 1, 0, 1]]


@pytest.mark.slow
def test_the_recipe_on_the_published_recogniser(corpus_model, tmp_path, capsys, provider):
    pytest.importorskip("sklearn")
    from export.digit_lines import write_lines

    write_lines(tmp_path, train=4, test=8)
    model, tuned = corpus_model("ppocrv4_rec"), tmp_path / "tuned.onnx"
    files = [model, "--train", tmp_path / "train.txt", "--test", tmp_path / "test.txt", "-o", tuned]
    options = f"--steps 2 --batch-size 2 --threads 1 --provider {provider}".split()
    assert ppocr.main([*map(str, files), *options]) == 0
    before = capsys.readouterr().out.split("before: ")[1].split("%")[0]
    assert float(before) < 40  # with a wrong dictionary or scale, it reads next to nothing
    old, new = onnx.load(model), onnx.load(tuned)
    changed = [(a, b) for a, b in zip(old.graph.node, new.graph.node, strict=True) if a != b]
    assert len(changed) == 222
    for a, b in changed:
        b.attribute[0].t.CopyFrom(a.attribute[0].t)
    assert new == old
