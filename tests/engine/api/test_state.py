"""States and contexts, from the options to the exported package."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers

import tilewright
from tests import tiny_decoders as tiny
from tests.engine.sampled import compile_untuned, load_models
from tilewright.api.options import Source
from tilewright.api.sequences import Divergence
from tilewright.api.settings import functions_of
from tilewright.api.sources import read_graph
from tilewright.errors import UserError
from tilewright.targets.host import host_target
from tilewright_app import cli

CONTEXT, PROMPT = 12, [3, 1, 4]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Built from a project. With the tokens that ONNX Runtime favours, until the context is full."""
    folder = tmp_path_factory.mktemp("decoder")
    path, tokens = tiny.with_grouped_queries(folder / "talk.onnx"), list(PROMPT)
    project = 'format = 1\nname = "talk"\nthreads = 1\noutput = "out"\n[[models]]\npath = "talk.onnx"\n'
    (folder / "talk.tilewright").write_text(f"{project}context = {CONTEXT}\n")
    assert CliRunner().invoke(cli.tilewright, ["build", str(folder / "talk.tilewright")]).exit_code == 0
    while len(tokens) <= CONTEXT:
        tokens.append(int(tiny.all_logits(path, np.array([tokens]))[0, -1].argmax()))
    return path, folder / "out", tokens[len(PROMPT) :]


def output_of(folder, *command):
    return subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, check=True).stdout


def test_the_c_programs_test_the_library_and_generate_tokens(exported):
    _, folder, favoured = exported
    for name in ("selftest", "generate"):
        output_of(folder, "cc", "-Wall", "-Werror", f"{name}.c", "libtalk.so", "-Wl,-rpath,.", "-lm", "-o", name)
    output_of(folder, "./selftest")

    def generated(*options):
        return list(map(int, output_of(folder, "./generate", *options, *PROMPT).split()))

    assert generated() == generated("-t", 5, "-k", 1) == favoured
    assert generated("-t", 5, "-s", 1) == generated("-t", 5, "-s", 1) != favoured
    assert generated("-n", 2) == favoured[:2]


def test_the_python_program_continues_a_text(exported, tmp_path):
    _, folder, favoured = exported
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(tiny.VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    command = (sys.executable, "-B", "generate.py", "--tokenizer", tmp_path / "tokenizer.json", "w3 w1 w4")
    assert output_of(folder, *command).split() == [f"w{n}" for n in favoured]
    assert output_of(folder, *command, "--temperature", 5, "--seed", 0).split() != [f"w{n}" for n in favoured]


def test_a_decoder_is_checked_over_a_sequence_and_rewinds(exported):
    with tilewright.load(exported[0], context=CONTEXT, threads=1) as model:
        found = model.check()
        assert found.agrees
        assert (found.divergence.positions, found.divergence.top1) == (8, 1)
        model.run(np.array([PROMPT]))
        model.rewind(2)
        assert model.run(np.array([PROMPT[2:]]))["logits"].argmax() == exported[2][0]
        with pytest.raises(UserError, match="no room for these tokens"):
            model.run(np.zeros((1, 10), np.int64))


def test_bench_gives_tokens_a_second_and_the_caches_size(exported):
    options = ["--context", str(CONTEXT), "--threads", "1", "--budget", "0.01", "--against", "onnxruntime", "--json"]
    found = json.loads(CliRunner().invoke(cli.tilewright, ["bench", str(exported[0]), *options]).stdout)
    assert found["cache"] == {"positions": CONTEXT, "bytes_per_position": 256, "fixed_bytes": 0}
    rates = found["tokens_per_second"]
    assert rates["prompt"]["tilewright"] == pytest.approx(6 / found["timings"]["tilewright"]["median"])
    weights = 4 * tiny.HIDDEN * ((tiny.HEADS + 2 * tiny.GROUPS) * tiny.DEPTH + tiny.VOCABULARY)
    assert 0 < rates["bytes_per_token"] - weights - 7 * 256 < weights / 8
    assert rates["decoding"].keys() == {"tilewright", "onnxruntime"}


def test_the_divergence_is_that_of_the_definition():
    ours, theirs = np.log([[0.25, 0.75], [0.9, 0.1]]), np.log([[0.6, 0.4], [0.9, 0.1]])
    found = Divergence.of(list(ours + 3), list(theirs), 0.01)
    assert found.largest == pytest.approx(0.6 * np.log(0.6 / 0.25) + 0.4 * np.log(0.4 / 0.75))
    assert (found.mean, found.top1, found.agrees) == (pytest.approx(found.largest / 2), 0.5, False)
    assert not Divergence.of([ours * np.nan], [theirs], 0.01).agrees


def test_a_state_lasts_from_call_to_call_until_a_reset(tmp_path):
    x = np.array([[1, 2, 3]], np.float32)
    with tilewright.load(tiny.running_sum(tmp_path / "m.onnx"), state={"hn": "h"}, threads=1) as model:
        assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
        assert [model.run(x)["y"].tolist() for _ in range(2)] == [[[2, 4, 6]], [[4, 8, 12]]]
        model.reset()
        assert model.run(x)["y"].tolist() == [[2, 4, 6]]
        assert model.check().agrees
        with pytest.raises(UserError, match="has no context"):
            model.rewind(0)


def test_silero_follows_a_stream_as_onnx_runtime_does_when_fed_by_hand(shared):
    path, state = shared / "models" / "silero_vad_16k.onnx", np.zeros((2, 1, 128), np.float32)
    graph = read_graph(Source(path, {"input": (1, 576)}, states={"stateN": "state"}))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    with load_models([compile_untuned(graph)], host_target(), 1) as library:
        model = library.model()
        for chunk in np.sin(np.arange(5 * 576, dtype=np.float32) ** 1.3 / 99).reshape(5, 1, 576):
            given = {"input": chunk} | ({"sr": np.array(16000)} if "sr" in graph.inputs else {})
            expected, state = session.run(None, given | {"state": state})
            np.testing.assert_allclose(model.run_list(given)[0], expected, 1e-3, 1e-6)


@pytest.mark.parametrize(
    ("states", "shapes", "message"),
    [
        ({"h": "hn"}, {"h": (1, 3)}, "names no output 'h'; write OUTPUT=INPUT"),
        ({"hn": "h", "y": "h"}, {}, "gives input 'h' two outputs"),
        ({"hn": "h", "y": "x"}, {}, "leaves none to give"),
        ({"hn": "x"}, {"h": (2, 3)}, r"is float32\[2, 3\], so it cannot be kept as input 'x'"),
        ({"hn": "h"}, {"h": (range(1, 3), 3)}, "varies in size"),
    ],
)
def test_a_state_that_cannot_be_is_refused(tmp_path, states, shapes, message):
    with pytest.raises(UserError, match=message):
        read_graph(Source(tiny.running_sum(tmp_path / "m.onnx"), shapes, states=states))


def test_a_cache_is_not_a_state_too(tmp_path):
    with pytest.raises(UserError, match="keeps 'in0' already; leave out its --state"):
        read_graph(Source(tiny.with_concat(tmp_path / "m.onnx"), positions=8, states={"out0": "in0"}))


def test_shared_options_hold_for_the_models_that_they_suit(tmp_path):
    paths = [tiny.running_sum(tmp_path / "a.onnx"), tiny.with_concat(tmp_path / "b.onnx")]
    found = functions_of([(path, {}) for path in paths], {"positions": 8, "states": {"hn": "h"}}, None)
    assert [(source.positions, source.states) for (source,) in found] == [(None, {"hn": "h"}), (8, {})]
