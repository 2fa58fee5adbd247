"""Decoders that keep their caches: piece by piece, they give the logits that ONNX Runtime does for the whole text."""

import random
import subprocess

import numpy as np
import pytest

from tests import tiny_decoders as tiny
from tests.engine.sampled import compile_untuned, contents_of, load_models, sampled_library
from tilewright.build.package import export_package
from tilewright.codegen.kernel import build_kernel
from tilewright.errors import UserError
from tilewright.graph import SizeWishes, evaluate_graph
from tilewright.importers.load import load_graph
from tilewright.measure.other_sizes import timed_sizes
from tilewright.memory.program import LoweredModel
from tilewright.planning.partition import partition
from tilewright.planning.space import Space
from tilewright.targets import load_target
from tilewright.targets.host import host_target
from tilewright.tensor import Size, valid_sizes
from tilewright_resources.loader import RunError

CONTEXT = 40
PIECES = (17, 1, 1, 3, 1, 16, 1)
IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (2, CONTEXT))
FRAMES = np.random.default_rng(1).normal(size=(1, 19, tiny.HIDDEN)).astype(np.float32)


def read(path, shapes=None, context=CONTEXT):
    return load_graph(path, shapes, wishes=SizeWishes(context=context))


def compiled(graph):
    return load_models([compile_untuned(graph)], host_target(), 1)


def assert_decodes(run, expected, ids=IDS[:1], tolerance=1e-4):
    for end, count in zip(np.cumsum(PIECES), PIECES, strict=True):
        logits = run(ids[:, end - count : end])
        np.testing.assert_allclose(logits, expected[:, end - 1 : end], 0, tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    path = tiny.with_grouped_queries(tmp_path_factory.mktemp("decoder") / "gqa.onnx", layers=2)
    with compiled(read(path)) as library:
        yield path, library


def test_a_builders_decoder_takes_only_tokens_and_gives_the_last_logits(decoder):
    path, library = decoder
    model = library.model()
    assert [[x["name"] for x in side] for side in (model.inputs, model.outputs)] == [["input_ids"], ["logits"]]
    assert_decodes(lambda ids: model.run([ids])["logits"], tiny.all_logits(path, IDS[:1]))


def test_a_full_context_and_a_bad_token_leave_the_state_as_it_was(decoder):
    model = decoder[1].model()
    model.run([IDS[:1, :38]])
    for ids, status in ((IDS[:1, :3], 16), (np.array([[1, tiny.VOCABULARY]]), 1)):
        with pytest.raises(RunError) as refused:
            model.run([ids])
        assert (refused.value.status, model.length) == (status, 38)
    expected = tiny.all_logits(decoder[0], IDS[:1])[:, -1:]
    np.testing.assert_allclose(model.run([IDS[:1, 38:]])["logits"], expected, 0, 1e-4)


def test_rewinding_gives_the_same_bits_whatever_lies_beyond(decoder):
    model = decoder[1].model()
    for pool in model._pools:
        pool[:] = 0xFF
    model.reset()
    model.run([IDS[:1, :9]])
    first = model.run([IDS[:1, 9:11]])["logits"]
    model.run([IDS[1:, :20]])
    with pytest.raises(ValueError, match="has filled 31 positions, so it cannot keep 32"):
        model.rewind(32)
    model.rewind(9)
    assert np.isfinite(first).all()
    assert model.run([IDS[:1, 9:11]])["logits"].tobytes() == first.tobytes()


def test_a_token_changes_only_its_own_position_of_the_state(decoder):
    model = decoder[1].model()
    state = model._pools[[pool["kind"] for pool in decoder[1].manifest["pools"]].index("state")]
    state[:] = 0xFF
    model.reset()
    model.run([IDS[:1, :1]])
    assert model.context["bytes_per_position"] == 2 * 2 * tiny.GROUPS * tiny.DEPTH * 4
    assert np.count_nonzero(state.view(np.int32) != -1) == model.context["bytes_per_position"] // 4 + 1


def test_windows_sinks_caps_and_batches_hold_under_any_schedule(tmp_path):
    options = {"local_window_size": 5, "softcap": 2.0, "rotary_interleaved": 1}
    path = tiny.with_grouped_queries(tmp_path / "m.onnx", sinks=True, **options)
    with sampled_library(read(path, {"input_ids": (2, range(1, 20))}), random.Random(0)) as library:
        model = library.model()
        assert_decodes(lambda ids: model.run([ids])["logits"], tiny.all_logits(path, IDS), IDS)


def test_a_half_width_decoder_keeps_half_width_caches(tmp_path):
    graph, states = read(path := tiny.with_grouped_queries(tmp_path / "m.onnx", dtype=np.float16)), {}
    assert {graph.values[x.updated].dtype for x in graph.caches} == {"float16"}
    assert sum(kernel.overwrites is not None for kernel in partition(graph).kernels) == 2
    assert_decodes(lambda ids: evaluate_graph(graph, [ids], states)[0], tiny.all_logits(path, IDS[:1]), tolerance=0.01)


@pytest.mark.parametrize("op_type", ["Attention", "MultiHeadAttention"])
def test_an_attention_operator_appends_to_its_own_past(tmp_path, op_type):
    graph, states = read(path := tiny.with_attention(tmp_path / "m.onnx", op_type)), {}
    assert len(graph.caches) == 2
    assert_decodes(lambda ids: evaluate_graph(graph, [ids], states)[0], tiny.all_logits(path, IDS[:1]))


def test_a_decoder_in_portable_c_rewinds(tmp_path):
    path, target = tiny.with_grouped_queries(tmp_path / "m.onnx"), load_target("portable-c")
    kernels = partition(read(path), chains=False)
    built = {x.workload: Space(x.workload, target, 1).first().schedule for x in kernels.kernels}
    model = LoweredModel("m", kernels, {own: build_kernel(own, schedule, target) for own, schedule in built.items()})
    export_package(contents_of([model], target, 1), tmp_path / "out", "m", expected=[[]])
    (tmp_path / "main.c").write_text(
        """#include <stdio.h>
        #include "out/m.h"
        static _Alignas(64) char workspace[M_WORKSPACE_BYTES], state[M_STATE_BYTES];
        int main(void) {
            int64_t ids[] = {3, 1, 4};
            float logits[M_OUTPUT_LOGITS_ELEMENTS];
            m_pools pools = {workspace, state};
            m_outputs outputs = {logits};
            if (m_reset(&pools) || m_run(&(m_inputs){ids, &(m_sizes){3}}, &outputs, &pools)) return 1;
            if (m_rewind(&pools, 4) != TW_BAD_SIZE || m_rewind(&pools, 1)) return 2;
            if (m_run(&(m_inputs){ids + 2, &(m_sizes){1}}, &outputs, &pools) || m_length(&pools) != 2) return 3;
            return fwrite(logits, sizeof logits, 1, stdout) != 1;
        }"""
    )
    subprocess.run(["cc", "main.c", "out/libm.c", "-lm", "-o", "main"], cwd=tmp_path, check=True)
    logits = np.frombuffer(subprocess.run([tmp_path / "main"], check=True, capture_output=True).stdout, np.float32)
    np.testing.assert_allclose(logits, tiny.all_logits(path, np.array([[3, 4]]))[0, -1], 0, 1e-4)


def test_caches_that_concat_joins_are_found_by_structure_and_never_copied(tmp_path):
    graph = read(path := tiny.with_concat(tmp_path / "m.onnx"))
    caches, kernels = {state.updated for state in graph.caches}, partition(graph).kernels
    (attention,) = [kernel for kernel in kernels if caches.intersection(kernel.inputs)]
    assert caches <= {*attention.inputs}
    assert graph.context.filled not in attention.workload.dag.outputs[0].symbols
    with compiled(graph) as library:
        model = library.model()
        assert_decodes(lambda ids: model.run([ids])["scores"], tiny.all_logits(path, IDS[:1]))


@pytest.mark.parametrize("write", [tiny.with_grouped_queries, tiny.with_concat])
def test_attention_is_timed_for_one_token_too_and_never_holds_all_scores_or_a_copy_of_the_cache(tmp_path, write):
    graph, rng = read(write(tmp_path / "m.onnx")), random.Random(0)
    caches = {state.updated for state in graph.caches}
    (workload,) = [kernel.workload for kernel in partition(graph).kernels if caches <= {*kernel.inputs}]
    assert sorted(timed_sizes(workload.dag, valid_sizes(workload.dag))[0].values()) == [1, CONTEXT]
    assert sum(tensor.storage.block > 1 for tensor in workload.dag.inputs) == 1
    space = Space(workload, host_target(), 2)
    for candidate in (space.first(), *(space.sample(rng) for _ in range(8))):
        stages = [stage for stage in candidate.schedule.state(workload).stages if stage.has_loops]
        assert not any(stage.is_cache for stage in stages)
        assert all(x.site for x in stages if sum(isinstance(n, Size) for n in x.tensor.shape) > 1)


@pytest.mark.parametrize("context", [CONTEXT, 2 * tiny.POSITIONS])
def test_a_mask_that_is_cut_from_a_table_gives_the_last_logits_too(tmp_path, context):
    graph, states = read(path := tiny.with_stored_mask(tmp_path / "m.onnx"), context=context), {}
    assert graph.values["logits"].shape == (1, 1, tiny.VOCABULARY) and not graph.found
    assert_decodes(lambda ids: evaluate_graph(graph, [ids], states)[0], tiny.all_logits(path, IDS[:1]))


@pytest.mark.parametrize("write", [tiny.with_concat, tiny.with_stored_mask])
def test_the_head_is_computed_for_one_position(tmp_path, write):
    graph = read(write(tmp_path / "m.onnx"))
    assert all(not value.varies for value in graph.values.values() if tiny.VOCABULARY in value.shape)


def test_a_merged_decoder_reads_the_encoders_states_only_on_an_empty_context(tmp_path):
    path = tiny.merged_with_encoder(tmp_path / "m.onnx")
    with compiled(read(path, {"encoder_hidden_states": (1, range(1, 25), tiny.HIDDEN)})) as library:
        model = library.model()
        for frames in (FRAMES[:, :3], FRAMES):
            model.reset()
            expected = tiny.all_logits(path, IDS[:1], encoder_hidden_states=frames)
            assert_decodes(lambda ids, x=frames: model.run([ids, x * (model.length == 0)])["logits"], expected)
        model.rewind(5)
        with pytest.raises(RunError, match="do not fit together"):
            model.run([IDS[:1, :1], FRAMES[:, :4]])


@pytest.mark.parametrize(
    ("shapes", "context", "message"),
    [
        ({}, None, "it is a decoder; give --context N"),
        ({}, 65, "has 64 positions; give at most --context 64"),
        ({}, 1, "at least 2 positions"),
        ({"attention_mask": (1, 4)}, 8, "the library supplies 'attention_mask'"),
        ({"input_ids": (1, range(1, 10))}, 8, r"cannot have 1\.\.9 tokens with --context 8"),
        ({"input_ids": (range(1, 3), 4)}, 8, "give its batch one size"),
        ({"input_ids": (0, 4)}, 8, "a batch of 0"),
    ],
)
def test_a_context_that_cannot_be_is_refused(decoder, shapes, context, message):
    with pytest.raises(UserError, match=message):
        read(decoder[0], shapes, context)


def test_a_model_without_a_past_is_no_decoder(tmp_path):
    with pytest.raises(UserError, match="--context finds no input"):
        read(tiny.running_sum(tmp_path / "m.onnx"))
