"""Checks and races SmolLM2-135M-Instruct in 4 bits: python -m tests.benchmarks.decoders --help

Each runtime reads a prompt of 128 tokens and then decodes, in a process of its own, and they take turns. ONNX Runtime
runs the same file, both with its presents fed back and with past and present in one buffer, and the faster counts.
llama.cpp runs the same weights at Q4_0. What is missing from --keep is made first, which needs these:

    uv pip install huggingface_hub gguf onnxruntime-genai onnx-ir torch transformers
    micromamba create -p llama -c conda-forge 'llama.cpp=*=cpu*'     # and then --llama llama/bin
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import psutil
from tabulate import tabulate
from tokenizers import Tokenizer

from tests.benchmarks.models import download
from tests.benchmarks.race import OURS, SETTLING_SECONDS, lead
from tests.benchmarks.ranges import library
from tilewright_resources.loader import Library

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS, CONTEXT = 128, 32, 1024
GROUPS, DEPTH = 3, 64
MOST_DIVERGENCE, MOST_SIZE = 0.01, 1.1
TEXT = (
    "A compiler turns a program that people can read into one that a machine can run. It first checks that the text "
    "makes sense, then rearranges the work so that less of it is needed, and at last chooses an instruction for each "
    "step. For a neural network, most of that work is in a few loops that multiply matrices. The order of those loops "
    "decides whether the numbers come from a fast cache or from the slow main memory, and so whether the answer takes "
    "a moment or a minute. No single order is best on every computer, which is why it pays to try many and to time "
    "each one. The winner is kept, and the search starts from it the next time that the same shapes come up. A small "
    "language model is a good test, because it reads a prompt in one way and writes its reply in quite another way."
)
GGUF_NAMES = {
    **{"model.embed_tokens": "token_embd", "model.norm": "output_norm", "model.layers": "blk"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def onnx_model(folder):
    if not (folder / "model.onnx").exists():
        command = ["-m", "onnxruntime_genai.models.builder", "-m", REPOSITORY, "-p", "int4", "-e", "cpu", "-o", folder]
        subprocess.run(
            [sys.executable, *command, "-c", folder / "cache", "--extra_options", "hf_token=false"], check=True
        )
    return folder / "model.onnx"


def gguf_model(path, tools):
    """It has no vocabulary, which llama-bench does without."""
    if path.exists():
        return path
    import gguf

    settings = json.loads(Path(download(REPOSITORY, "config.json")).read_bytes())
    writer = gguf.GGUFWriter(whole := path.with_suffix(".f32"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(settings["vocab_size"])
    writer.add_context_length(settings["max_position_embeddings"])
    writer.add_embedding_length(settings["hidden_size"])
    writer.add_block_count(settings["num_hidden_layers"])
    writer.add_feed_forward_length(settings["intermediate_size"])
    writer.add_head_count(settings["num_attention_heads"])
    writer.add_head_count_kv(settings["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    writer.add_rope_freq_base(settings["rope_theta"])
    data = np.memmap(download(REPOSITORY, "model.safetensors"), mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if "shape" in entry:
            tensor = data[start:][slice(*entry["data_offsets"])].view(ml_dtypes.bfloat16).reshape(entry["shape"])
            if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring features
                tensor = tensor.reshape(-1, 2, DEPTH // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            for theirs, own in GGUF_NAMES.items():
                name = name.replace(theirs, own)
            writer.add_tensor(name, np.array(tensor, np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    subprocess.run([tools / "llama-quantize", whole, path, "Q4_0"], check=True, capture_output=True)
    whole.unlink()
    return path


class Ours:
    def __init__(self, folder, threads):
        self.model = Library(folder).model()
        self.reset = self.model.reset

    def __call__(self, ids):
        return self.model.run([ids])["logits"][0, -1]


class FedBack:
    def __init__(self, path, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.names = [x.name for x in self.session.get_inputs() if x.name.startswith("past")]
        self.presents = [name.replace("past_key_values", "present") for name in self.names]
        self.reset()

    def reset(self):
        self.length, self.pasts = 0, [np.zeros((1, GROUPS, 0, DEPTH), np.float32) for _ in self.names]

    def inputs(self, ids):
        self.length += ids.shape[1]
        return {"input_ids": ids, "attention_mask": np.ones((1, self.length), np.int64)}

    def __call__(self, ids):
        feeds = self.inputs(ids) | dict(zip(self.names, self.pasts, strict=True))
        logits, *self.pasts = self.session.run(["logits", *self.presents], feeds)
        return logits[0, -1]


class OneBuffer(FedBack):
    """As onnxruntime-genai runs it."""

    def __init__(self, path, threads):
        super().__init__(path, threads)
        self.binding, room = self.session.io_binding(), (1, GROUPS, PROMPT + STEPS, DEPTH)
        self.buffers = [onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(room, np.float32)) for _ in self.names]
        self.binding.bind_output("logits")
        for name, present, buffer in zip(self.names, self.presents, self.buffers, strict=True):
            self.binding.bind_ortvalue_input(name, buffer)
            self.binding.bind_ortvalue_output(present, buffer)

    def __call__(self, ids):
        for name, array in (held := self.inputs(ids)).items():
            self.binding.bind_cpu_input(name, array)
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)
        del held
        return self.binding.get_outputs()[0].numpy()[0, -1]


_opened = []


def _open(kind, source, threads):
    """The bytes that the process has grown by once it has run."""
    before = psutil.Process().memory_info().rss
    _opened.append(kind(str(source), threads))
    _turn(np.zeros((1, PROMPT + STEPS), np.int64))
    return psutil.Process().memory_info().rss - before


def _turn(ids):
    """The seconds for a token of the prompt and for one after it, and the logits."""
    _opened[0].reset()
    start, logits = time.perf_counter(), [_opened[0](ids[:, :PROMPT])]
    middle = time.perf_counter()
    logits += [_opened[0](ids[:, n : n + 1]) for n in range(PROMPT, PROMPT + STEPS)]
    return (middle - start) / PROMPT, (time.perf_counter() - middle) / STEPS, np.array(logits)


def _rewound(ids):
    _opened[0].model.rewind(PROMPT)
    return np.array([_opened[0](ids[:, n : n + 1]) for n in range(PROMPT, PROMPT + STEPS)])


def llama_turn(tools, model, threads):
    def seconds(*options):
        command = [tools / "llama-bench", "-m", model, "-t", threads, "-r", 1, "-o", "json", *options]
        (result,) = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
        return 1 / result["avg_ts"]

    return seconds("-p", PROMPT, "-n", 0), seconds("-p", 0, "-n", STEPS, "-d", PROMPT), None


def divergence(ours, theirs):
    shifted = [x.astype(np.float64) - x.max(axis=1, keepdims=True) for x in (ours, theirs)]
    q, p = (x - np.log(np.exp(x).sum(axis=1, keepdims=True)) for x in shifted)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def contest(path, folder, llama, ids, threads, turns):
    """Prints the figures, and says whether the library is right."""
    kinds = {OURS: (Ours, folder), "onnxruntime": (FedBack, path), "onnxruntime, one buffer": (OneBuffer, path)}
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawning)) for name in kinds}
        memory = {name: pools[name].submit(_open, *kind, threads).result() for name, kind in kinds.items()}
        takers = {name: lambda pool=pool: pool.submit(_turn, ids).result() for name, pool in pools.items()}
        takers |= {"llama.cpp": partial(llama_turn, *llama, threads)} if llama else {}
        results = {name: [] for name in takers}
        for _ in range(turns):
            for name, take in takers.items():
                time.sleep(SETTLING_SECONDS)
                results[name].append(take())
        again = pools[OURS].submit(_rewound, ids).result()
    phases = [{name: [turn[k] for turn in own] for name, own in results.items()} for k in (0, 1)]
    rows = [
        [
            name,
            *(x for p in phases for x in (f"{1 / statistics.median(p[name]):.0f}", f"{lead(p, OURS, name):.2f}×")),
            f"{memory[name] / 1e6:.0f}" if name in memory else "",
        ]
        for name in results
    ]
    heads = [f"{threads} thread{'s' * (threads > 1)}", "Prompt, tokens/s", "Our lead", "Decoding, tokens/s", "Our lead"]
    print(tabulate(rows, [*heads, "Memory, MB"], "github", disable_numparse=True))
    ours, theirs = results[OURS][-1][2], results["onnxruntime"][-1][2]
    manifest = json.loads((folder / "manifest.json").read_bytes())
    size = (folder / manifest["library"]).stat().st_size / sum(x.stat().st_size for x in path.parent.glob("*.onnx*"))
    top1 = np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
    mean, is_same = divergence(ours, theirs), again.tobytes() == ours[1:].tobytes()
    print(
        f"Mean KL divergence {mean:.2g}, and the same likeliest token at {top1:.0%} "
        f"of {len(ours)} positions. The library is {size:.3f}× the file. After a rewind the bits "
        f"{'are the same' if is_same else 'DIFFER'}.\n",
        flush=True,
    )
    return mean < MOST_DIVERGENCE and size <= MOST_SIZE and is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--budget", type=float, default=180, help="seconds of tuning; 0 for none")
    parser.add_argument("--keep", type=Path, help="a folder for the models and libraries; those that exist are reused")
    parser.add_argument("--model", type=Path, help="the model builder's folder, if it is elsewhere")
    parser.add_argument("--llama", type=Path, help="the folder of llama-bench, if that is not on the PATH")
    parser.add_argument("--turns", type=int, default=7)
    options, verdicts = parser.parse_args(), []
    tools = options.llama or ((found := shutil.which("llama-bench")) and Path(found).parent)
    if not tools:
        print("llama.cpp is left out, since llama-bench was not found", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        (keep := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        path = onnx_model(options.model or keep / "smollm2")
        llama = tools and (tools, gguf_model(keep / "smollm2-q4_0.gguf", tools))
        tokenizer = Tokenizer.from_file(str(path.with_name("tokenizer.json"))).compile()
        ids = np.array([tokenizer.encode(TEXT).ids[: PROMPT + STEPS]])
        assert ids.size == PROMPT + STEPS
        for threads in options.threads:
            place = keep / f"smollm2-{threads}-{options.budget:.0f}"
            _, folder = library(path, ["--context", CONTEXT], options.budget, threads, place)
            verdicts.append(contest(path, folder, llama, ids, threads, options.turns))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
