"""Tables of text: to classify, to match in pairs, and for a language model to continue."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pytest
from onnxruntime.quantization import quantize_dynamic
from pyarrow import parquet

from onnx_ops import InputError, Trainer, read_job
from tests.jobs.models import (
    TEMPLATE,
    TICKETS,
    TOPICS,
    chat,
    ids,
    words,
    write_decoder,
    write_encoder,
    write_json,
    write_json_lines,
    write_tickets,
)
from tests.training.models import run

ROWS = [("my café, the invoice", "billing"), ('the "parcel"', "shipping"), *TICKETS[1:3]]
OTHERS = "please help my refund,billing\nplease help my parcel,shipping\n"
CLEAN = f'text,label\n"my café, the invoice",billing\n"the ""parcel""",shipping\n{OTHERS}'
SEMICOLONS = CLEAN.replace(",", ";").replace('"my café; the invoice"', "my café, the invoice")
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
AS_SAVED = {
    "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "excel_hint.csv": "sep=;\n" + SEMICOLONS,
    "CASE.CSV": CLEAN.replace("text,label", " Text , LABEL "),
    "empty_rows.csv": CLEAN.replace("\n", "\n\n,\n"),
    "title.csv": "Tickets of March, by team\n\n" + CLEAN,
    "no_header.csv": CLEAN.removeprefix("text,label\n"),
    "other_names.csv": CLEAN.replace("text,label", "Complaint,Team"),
    "accent_apart.csv": CLEAN.replace("é", "e\u0301"),
    "index.csv": "".join(f"{n or ''},{x}\n" for n, x in enumerate(CLEAN.splitlines())),
    "tabs.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=2),
}


def whole_batch(model, data, **options):
    job = read_job(model, data, holdout=0, batch_size=64, **options)
    return job.training.batch(job.training.rows)


def encoded(path, text):
    tokens = np.array([ids(f"[CLS] {text} [SEP]")])
    feeds = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    return next(iter(run(path, feeds).values()))[0]


@pytest.mark.parametrize("name", [*AS_SAVED, "table.parquet"])
def test_tables_as_people_save_them(name):
    write_encoder()
    if name in AS_SAVED:
        Path(name).write_bytes(AS_SAVED[name].encode())
    else:
        parquet.write_table(pa.Table.from_pylist(OBJECTS), name)
    batch = whole_batch("encoder.onnx", name, new_head=True)
    texts = ["[CLS] my café , the invoice [SEP]", '[CLS] the " parcel " [SEP] [PAD]']
    assert list(map(words, batch["input_ids"][:2])) == texts
    assert batch["attention_mask"].sum(1).tolist() == [7, 6, 6, 6]
    assert batch["labels"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "line 2: it is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: it is not UTF-8"),
        (CLEAN + "my, the parcel,shipping", "line 6: it has 3 cells, not 2"),
        (CLEAN + "my parcel,", "line 6: its 'label' is empty"),
        (CLEAN + "my parcel,NaN", "line 6: its label is NaN"),
        (CLEAN + "my parcel,0.5", "line 6: its label 0.5 is a fraction"),
        (CLEAN + '"my parcel,shipping', "line 6: its quotes do not pair up"),
        ("body,message,label\na,b,c\n", "could both be the text"),
        ("text,label\n", "no samples"),
        ("text,label\nmy parcel,a\nmy login,a\n", "only the class 'a'"),
        (b"PK\x03\x04", "a workbook"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(content, message):
    write_encoder()
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read_job("encoder.onnx", "t.csv", new_head=True)


@pytest.mark.parametrize("typed", ["Billing", "billing.", "\uff42illing"])
def test_a_label_typed_otherwise_is_the_same_class(typed):
    write_encoder()
    write_tickets(rows=[*TICKETS, ("my refund", typed)])
    with pytest.warns(UserWarning, match="line 26: .* is read as 'billing'"):
        assert whole_batch("encoder.onnx", "tickets.csv", new_head=True)["labels"][-1] == 1


def test_a_long_text_is_cut_and_keeps_its_special_tokens():
    write_encoder()
    write_tickets()
    with pytest.warns(UserWarning, match="line 2: it is cut to 4 tokens"):
        batch = whole_batch("encoder.onnx", "tickets.csv", new_head=True, max_length=4)
    assert words(batch["input_ids"][0]) == "[CLS] please help [SEP]"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_texts():
    write_encoder()
    write_tickets(rows=[(f"{text} " * 50, label) for text, label in TICKETS] * 40)
    read_job("encoder.onnx", "tickets.csv", new_head=True)  # for the imports
    tracemalloc.start()
    job = read_job("encoder.onnx", "tickets.csv", new_head=True)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(job.training) == 864
    assert held < Path("tickets.csv").stat().st_size / 3


@pytest.mark.parametrize("batch", ["batch", 1])
def test_train_gives_a_quantised_encoder_a_head(batch, onnx_ops_says):
    write_encoder(batch=batch)
    quantize_dynamic("encoder.onnx", "int8.onnx")
    write_tickets(rows=TICKETS * 4)
    flags = "--data tickets.csv --tokenizer tokenizer.json"
    printed = onnx_ops_says(f"train int8.onnx {flags} --new-head --lora 8 -o tuned.onnx")
    assert "96 texts to classify (text in 'text', label in 'label')" in printed
    tuned = onnx.load("tuned.onnx")
    assert "MatMulInteger" in {node.op_type for node in tuned.graph.node}
    classes = json.loads({x.key: x.value for x in tuned.metadata_props}["labels"])
    for team, topics in TOPICS.items():
        assert classes[encoded("tuned.onnx", f"the {topics[0]} is broken").argmax()] == team
    assert "96 samples: loss" in (printed := onnx_ops_says(f"eval tuned.onnx {flags}"))
    assert "accuracy 1\n" in printed


def test_an_encoder_without_a_head_says_what_to_add():
    write_encoder()
    write_tickets()
    with pytest.raises(InputError, match="add --new-head"):
        read_job("encoder.onnx", "tickets.csv")


def test_the_contrastive_loss_is_that_of_the_cosines():
    """The third pair repeats the first one's match, which must count against neither."""
    write_encoder()
    pairs = [("my invoice", "billing"), ("the parcel is late", "shipping"), ("refund", "billing")]
    write_json_lines("pairs.jsonl", [{"query": a, "positive": b} for a, b in pairs])
    job = read_job("encoder.onnx", "pairs.jsonl", holdout=0)
    means = np.array([[encoded("encoder.onnx", x).mean(0) for x in pair] for pair in pairs])
    firsts, seconds = (means / np.linalg.norm(means, axis=2, keepdims=True)).swapaxes(0, 1)
    weights = np.exp(20 * firsts @ seconds.T) * [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    expected = -np.log(weights.diagonal() / weights.sum(1)).mean()
    scores = Trainer(job.model, loss=job.loss, threads=1).evaluate(job.training.in_order())
    assert scores["loss"] == pytest.approx(expected, rel=1e-4)


def test_train_brings_pairs_together(onnx_ops_says):
    write_encoder()
    write_json_lines("pairs.jsonl", [{"query": a, "positive": b} for a, b in TICKETS])
    onnx_ops_says("train encoder.onnx --data pairs.jsonl --lr 0.02 --epochs 30 -o tuned.onnx")
    teams = np.array([encoded("tuned.onnx", team).mean(0) for team in TOPICS])
    teams /= np.linalg.norm(teams, axis=1, keepdims=True)
    nearest = [(teams @ encoded("tuned.onnx", x[1]).mean(0)).argmax() for x in TOPICS.values()]
    assert nearest == [0, 1, 2]


TURNS = ["my parcel", "shipping", "my login", "account"]
SHAREGPT = [{"from": ("human", "gpt")[n % 2], "value": x} for n, x in enumerate(TURNS)]
ONE_TURN = "<s> user my parcel </s> <s> assistant shipping </s>"
TWO_TURNS = f"{ONE_TURN} <s> user my login </s> <s> assistant account </s>"
PAIR = {"prompt": "my parcel", "completion": " shipping"}


@pytest.mark.parametrize(
    ("row", "options", "tokens", "learnt"),
    [
        (chat(*TURNS), {}, TWO_TURNS, "shipping </s> account </s>"),
        ({"conversations": SHAREGPT}, {}, TWO_TURNS, "shipping </s> account </s>"),
        (chat(*TURNS[:3]), {}, ONE_TURN, "shipping </s>"),
        (PAIR, {}, "my parcel shipping </s>", "shipping </s>"),
        (PAIR, {"as_chat": True}, ONE_TURN, "shipping </s>"),
        ({"text": "my parcel"}, {}, "my parcel </s>", "my parcel </s>"),
    ],
)
def test_what_a_language_model_learns(row, options, tokens, learnt):
    write_decoder()
    write_json_lines("data.jsonl", [row])
    batch = whole_batch("decoder", "data.jsonl", **options)
    (labels,), (inputs,) = batch["labels"], batch["input_ids"]
    assert (words(inputs), words(labels)) == (tokens, learnt)
    assert ((labels == inputs) | (labels == -100)).all()


def test_an_answer_that_the_template_later_rewrites_is_learnt_as_it_is_first_said():
    """As do the templates that drop a model's earlier reasoning."""
    write_decoder()
    template = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('.')[-1]")
    write_json("decoder/tokenizer_config.json", {"eos_token": "</s>", "chat_template": template})
    write_json_lines("chats.jsonl", [chat("parcel", "late . shipping", "login", "help . account")])
    batch = whole_batch("decoder", "chats.jsonl")
    assert list(map(words, batch["labels"])) == ["late . shipping </s>", "help . account </s>"]
    assert "late" not in words(batch["input_ids"][1])


def test_plain_text_is_cut_so_that_each_token_is_predicted_once():
    write_decoder()
    Path("book.txt").write_text("the parcel is late\nplease help\n\n\nmy login\n")
    batch = whole_batch("decoder", "book.txt", max_length=4)
    expected = ["the parcel is late", "late please help </s>", "my login </s>"]
    assert list(map(words, batch["labels"])) == expected


def test_a_long_file_without_empty_lines_is_read_in_parts():
    write_decoder()
    Path("book.txt").write_text("the parcel is late\n" * 8000)
    job = read_job("decoder", "book.txt")
    assert len(set(job.training.samples.groups)) == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("my parcel"), "no answer of the assistant"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        (chat("my parcel", " "), "message 2 has no content"),
        (chat("my parcel " * 600, "shipping"), "nothing to learn lies within its first 1024"),
    ],
)
def test_a_bad_chat_is_reported_with_its_line(row, message):
    write_decoder()
    write_json_lines("chats.jsonl", [chat(*TURNS), row])
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{message}"):
        read_job("decoder", "chats.jsonl")


def test_a_chat_template_cannot_reach_python():
    write_decoder()
    template = "{{ cycler.__init__.__globals__.os.mkdir('made') }}"
    write_json("decoder/tokenizer_config.json", {"chat_template": template})
    write_json_lines("chats.jsonl", [chat(*TURNS)])
    with pytest.raises(InputError, match="unsafe"):
        read_job("decoder", "chats.jsonl")
    assert not Path("made").exists()


def test_train_teaches_answers_and_hands_on_the_folder(onnx_ops_says):
    write_decoder()
    write_json_lines("chats.jsonl", [chat(*ticket) for ticket in TICKETS])
    line = "train decoder/ --data chats.jsonl --lora 8 --lr 0.02 --epochs 25 -o tuned/"
    assert "24 chats in the model's template" in onnx_ops_says(line)
    for file in Path("decoder").iterdir():
        is_same = file.read_bytes() == Path("tuned", file.name).read_bytes()
        assert is_same == (file.name != "model.onnx")
    for text, team in TICKETS[:6]:
        tokens = np.array([ids(f"<s> user {text} </s> <s> assistant {team}")])
        logits = run("tuned/model.onnx", {"input_ids": tokens, "attention_mask": tokens * 0 + 1})
        assert words(logits["logits"][0, -2:].argmax(1)) == f"{team} </s>"


@pytest.mark.parametrize(("width", "lr"), [(32, 2e-3), (1152, 1e-3)])
def test_the_adapters_of_a_wider_model_learn_more_slowly(width, lr):
    write_decoder(width=width)
    write_json_lines("chats.jsonl", [chat(*ticket) for ticket in TICKETS])
    assert read_job("decoder", "chats.jsonl").recipe(lora=True).lr == lr


def test_a_folder_is_written_neither_over_its_source_nor_among_other_files(onnx_ops_says):
    write_decoder()
    write_json_lines("chats.jsonl", [chat(*ticket) for ticket in TICKETS])
    line = "train decoder --data chats.jsonl --lora 8 -o"
    assert "would overwrite the input" in onnx_ops_says(f"{line} decoder/", 2)
    Path("other").mkdir()
    Path("other/chat_template.jinja").touch()
    assert "belongs to another model" in onnx_ops_says(f"{line} other", 2)
