"""A Trainer's start and its peaks: `python -m benchmarks.starting decoder|weights`.

`decoder` exports a language model of SmolLM2-135M's shape, with a cache and random weights.
`weights` starts on chains of 100, 1,000 and 4,000 small weights. `--size` gives another number of
layers, or other numbers of weights. Each figure comes from a new process. Memory needs Linux.
"""

import argparse
import gc
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import onnx_ops
from benchmarks.harness import THREADS
from benchmarks.run import in_new_processes, resident_megabytes
from onnx_ops import graph

VOCABULARY, CACHE_HEADS, HEAD_SIZE = 49152, 3, 64
BATCH, TOKENS, STEPS = 2, 64, 3


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def export_decoder(path: Path, layers: int) -> None:
    """A TorchScript export, which stores the tied embedding twice, as published files do."""
    import torch
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=9 * HEAD_SIZE,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=CACHE_HEADS,
        tie_word_embeddings=True,
        attn_implementation="eager",
    )
    source = LlamaForCausalLM(config)
    for weight in source.parameters():
        weight.data += 0.01 * torch.randn_like(weight)  # or the exporter merges equal ones

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.lm_head = source.model, source.lm_head

        def forward(self, ids, mask, positions, *past):
            cache = DynamicCache()
            for layer in range(layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            new, total = ids.shape[1], mask.shape[1]
            causal = torch.arange(total)[None] <= (torch.arange(new) + total - new)[:, None]
            bias = torch.where(causal & mask.bool()[:, None, None], 0.0, torch.finfo().min)
            result = self.model(ids, bias, positions, past_key_values=cache, use_cache=True)
            present = (x for layer in cache.layers for x in (layer.keys, layer.values))
            return self.lm_head(result.last_hidden_state), *present

    past, present = cache_names("past_key_values", layers), cache_names("present", layers)
    axes = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    axes |= {name: {0: "batch", 2: "total"} for name in present}
    ones = partial(torch.ones, dtype=torch.long)
    cached = (torch.zeros(2, CACHE_HEADS, 3, HEAD_SIZE) for _ in past)
    torch.onnx.export(
        Decoder().eval(),
        (ones(2, 4), ones(2, 7), torch.arange(3, 7).repeat(2, 1), *cached),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *past],
        output_names=["logits", *present],
        dynamic_axes=axes,
        opset_version=14,
        dynamo=False,
    )


def decoder_batch(layers: int) -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (BATCH, TOKENS + 1))
    empty = np.zeros((BATCH, CACHE_HEADS, 0, HEAD_SIZE), np.float32)
    return dict.fromkeys(cache_names("past_key_values", layers), empty) | {
        "input_ids": tokens[:, :-1],
        "labels": tokens[:, 1:],
        "attention_mask": np.ones((BATCH, TOKENS), np.int64),
        "position_ids": np.tile(np.arange(TOKENS), (BATCH, 1)),
    }


def phase(name: str, work):
    """Print the seconds and the process's peak memory during `work`, and return its result."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    print(f"{name}: {seconds:.1f} s, peak {resident_megabytes('VmHWM'):,.0f} MB", flush=True)
    return result


def train_decoder(path: Path, layers: int) -> None:
    loss, batch = onnx_ops.Loss("cross-entropy", class_axis=-1), decoder_batch(layers)
    trainer = phase("starting", partial(onnx_ops.Trainer, path, loss=loss, threads=THREADS))
    steps = f"{STEPS} steps of {BATCH} x {TOKENS} tokens"
    phase(steps, lambda: [trainer.step(batch) for _ in range(STEPS)])
    phase("saving", partial(trainer.save, path.with_name("tuned.onnx")))
    phase("writing a checkpoint", partial(trainer.save_checkpoint, path.with_name("checkpoint")))


def decoder(sizes: list[int] | None) -> None:
    for layers in sizes or [30]:
        with tempfile.TemporaryDirectory() as folder:
            in_new_processes(export_decoder, (path := Path(folder, "decoder.onnx"), layers))
            print(f"{layers} layers, {path.stat().st_size / 2**20:,.0f} MB", flush=True)
            in_new_processes(train_decoder, (path, layers))


def start_on_chain(count: int) -> None:
    rng = np.random.default_rng(0)
    x = y = graph.input("x", np.float32, ["batch", 8])
    for layer in range(count // 2):
        matrix = graph.weight(f"weight{layer}", rng.standard_normal((8, 8), np.float32) / 3)
        y = graph.op.Tanh(y @ matrix + graph.weight(f"bias{layer}", rng.random(8, np.float32)))
    model, ones = graph.build([x], {"y": y}), np.ones((4, 8), np.float32)
    start = partial(onnx_ops.Trainer, model, loss="mse", threads=THREADS)
    trainer = phase(f"{count:,} weights, starting", start)
    phase(f"{count:,} weights, the first step", partial(trainer.step, {"x": ones, "targets": ones}))


def weights(sizes: list[int] | None) -> None:
    for count in sizes or [100, 1000, 4000]:
        in_new_processes(start_on_chain, (count,))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = {"decoder": decoder, "weights": weights}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--size", type=int, nargs="+")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments.size)
