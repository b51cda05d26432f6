"""A folder of onnxruntime-genai's builder goes in, and one that it loads comes out."""

import json
from pathlib import Path

import pytest

from tests.jobs.models import chat, write_json, write_json_lines

pytest.importorskip("torch")
genai = pytest.importorskip("onnxruntime_genai")

from tests.quantised import decoders  # noqa: E402

ANSWERS = {"cat": "mew", "dog": "woof", "cow": "moo"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.mark.slow
def test_a_4_bit_model_answers_in_onnxruntime_genai(tmp_path, onnx_ops_says):
    decoders.built(decoders.source("llama"), tmp_path, "int4")
    Path("out/chat_template.jinja").write_text(TEMPLATE)
    write_json("out/tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    write_json_lines("chats.jsonl", [chat(*pair) for pair in ANSWERS.items()])
    onnx_ops_says(
        "train out/ --data chats.jsonl --lora 8 --holdout 0 --steps 60 --lr 0.01 -o tuned/"
    )
    model = genai.Model("tuned")
    tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
    for question, answer in ANSWERS.items():
        asked = tokenizer.apply_chat_template(json.dumps(chat(question)["messages"]))
        prompt = tokenizer.encode(asked)
        settings.set_search_options(do_sample=False, max_length=len(prompt) + len(answer) + 1)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        assert tokenizer.decode(generator.get_sequence(0)[len(prompt) :]) == f"{answer};"
