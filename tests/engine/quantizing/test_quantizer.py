import tracemalloc
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.engine.quantizing.float_models import (
    AVX2,
    NO_FPU,
    VNNI_LIKE,
    encoder,
    error,
    fragile,
    matrix,
    mobile_cnn,
    outputs,
    parsed,
    pictures,
    quantized,
    quantizer,
    residual_cnn,
    rows,
    sentences,
    silent,
    stored_arrays,
)
from tilewright.errors import UserError
from tilewright.importers.onnx.file import open_model

ANY_TARGET = pytest.mark.parametrize("target", [AVX2, NO_FPU])


def by_onnxruntime(model, samples, folder):
    from onnxruntime.quantization import QuantType, quantize_static

    remaining = iter(samples)
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    onnx.save(model, folder / "float.onnx")
    quantize_static(
        folder / "float.onnx", folder / "plain.onnx", reader, per_channel=True, activation_type=QuantType.QUInt8
    )
    return onnx.load(folder / "plain.onnx")


def precisions(result):
    return [layer.precision for layer in result.layers]


@pytest.mark.parametrize("target", [VNNI_LIKE, AVX2])
def test_a_residual_network_loses_no_more_than_with_onnxruntimes_quantiser(target, tmp_path):
    model, samples, others = residual_cnn(), pictures(18), pictures(40, seed=1)
    result, made = quantized(model, samples, target)
    assert set(precisions(result)) == {"int8"}
    assert (result.calibration_samples, result.held_out_samples, result.top1_agreement) == (14, 4, 1)
    assert error(made, model, others) <= error(by_onnxruntime(model, samples, tmp_path), model, others)


def test_weights_for_a_cpu_without_vnni_cannot_saturate_a_sum_of_16_bits():
    model, others = residual_cnn(), pictures(8, seed=1)
    _, made = quantized(model, pictures(18), AVX2)
    deep = [np.int32(x) for x in stored_arrays(made, np.int8) if x.ndim == 4 and x.shape[1] == 16]
    fours = [x.reshape(16, 2, 4, 2, -1) for x in deep]
    assert len(deep) == 5
    assert all(np.maximum(sign * x, 0).sum((1, 3)).max() <= 128 for x in fours for sign in (1, -1))
    assert error(made, model, others, optimised=True) < 1.5 * error(made, model, others) < 0.05


def test_channels_of_unlike_sizes_are_evened_out_where_plain_int8_fails(tmp_path):
    model, samples, others = mobile_cnn(), pictures(24), pictures(24, seed=1)
    result, made = quantized(model, samples)
    assert set(precisions(result)) == {"int8"}
    assert error(made, model, others) < 0.05 < 0.15 < error(by_onnxruntime(model, samples, tmp_path), model, others)


def test_a_transformers_outliers_are_smoothed_and_its_sizes_stay_dynamic():
    model = encoder()
    result, made = quantized(model, sentences(32), AVX2)
    assert {layer.precision for layer in result.layers if layer.weight_bits} == {"int8"}
    assert (list(made.graph.input), list(made.graph.output)) == (list(model.graph.input), list(model.graph.output))
    assert error(made, model, [*sentences(8, seed=1), {"ids": np.arange(150).reshape(3, 50)}]) < 0.04
    assert not [x for x in stored_arrays(made, np.float32) if x.size >= 32 * 32]


def test_rare_extremes_are_clipped_to_make_the_steps_finer():
    model = parsed("(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f"))
    samples = np.float32(np.random.default_rng(0).laplace(size=(8, 40_000, 4)))
    samples[:, 0] = 30
    _, made = quantized(model, samples)
    (node,) = (node for node in made.graph.node if node.op_type == "QuantizeLinear")
    (scale,) = (onnx.numpy_helper.to_array(x) for x in made.graph.initializer if x.name == node.input[1])
    assert 20 / 255 < scale < 0.97 * (30 - samples.min()) / 255


def test_the_bias_makes_up_for_what_rounding_shifts():
    """Each filter's small taps all round the same way, and the inputs' mean magnifies that."""
    filters = np.tile(np.float32([1, *[0.003] * 8]).reshape(1, 1, 3, 3), (3, 1, 1, 1))
    model = parsed("(float[1, 3, 12, 12] x) => (float[1, 3, 10, 10] y) { y = Conv<group=3>(x, w) }", w=filters)
    samples = [{"x": sample["x"] + 10} for sample in pictures(16)]
    _, made = quantized(model, samples, max_error=1)
    assert abs((outputs(made, samples)["y"] - outputs(model, samples)["y"]).mean()) < 0.01 * (8 * 0.003 * 10)


@ANY_TARGET
def test_dead_channels_keep_their_bias_far_from_the_limit_of_int32(target):
    weights = matrix(32, 4) * np.float32([1, 0, 1e-12, 1e-30])
    model = parsed("(float[4, 32] x) => (float[4, 4] y) { y = Gemm(x, w, b) }", w=weights, b=np.float32([0, 2, -3, 0]))
    result, made = quantized(model, rows(16), target)
    assert max(np.abs(x).max() for x in stored_arrays(made, np.int32)) <= 2**23
    found = outputs(made, rows(1), result.integer_ports)["y"].reshape(4, 4)
    np.testing.assert_allclose(found[:, 1:], [[2, -3, 0]] * 4, atol=0.03)


@ANY_TARGET
def test_the_default_budget_widens_only_the_layer_that_int8_would_ruin(target):
    (model, names), others = fragile(), rows(32, seed=1)
    calibrated = quantizer(model, rows(32), target)
    result, made = calibrated.choose(None, {}, silent)
    assert precisions(result) == ["int8", "int16", "int8"]
    assert max(result.layers, key=lambda layer: layer.error).name == names[1]
    assert error(made, model, others, result.integer_ports) == pytest.approx(result.error, rel=0.3)
    assert result.error < result.max_error == 0.1 < result.curve[0].error
    onnx.checker.check_model(made, full_check=True)
    pinned, ruined = calibrated.choose(None, {names[1]: "int8"}, silent)
    assert not pinned.within_budget
    assert error(ruined, model, others, pinned.integer_ports) > 0.1


def test_smaller_budgets_cost_time_and_are_kept_on_other_samples():
    (model, _), others = fragile(), rows(32, seed=1)
    calibrated, times = quantizer(model, rows(64)), []
    for budget in (1, 0.05, 0.01, 0.001, 0):
        result, made = calibrated.choose(budget, {}, silent)
        assert result.within_budget
        assert error(made, model, others) <= budget + 1e-4
        assert [point.time for point in result.curve] == sorted(point.time for point in result.curve)
        times.append(result.after.time)
    assert times[0] == 3 < times[1] < times[2] <= times[3] <= times[4] == 12
    assert "every layer is left in float" in result.warnings[0]


@pytest.mark.parametrize("slow", [0, 1])
def test_of_two_like_layers_the_one_that_gains_less_time_goes_back(slow):
    graph = "(float[4, 32] x, float[4, 32] z) => (float[4, 32] y) { a = MatMul(x, v) b = MatMul(z, w) y = Add(a, b) }"
    samples = [{"x": a["x"], "z": b["x"]} for a, b in zip(rows(64), rows(64, seed=1), strict=True)]
    calibrated = quantizer(parsed(graph, v=matrix(32, 32), w=matrix(32, 32, seed=1)), samples, costs={"ab"[slow]: 50})
    result, _ = calibrated.choose(0.95 * calibrated.choose(1, {}, silent)[0].error, {}, silent)
    assert [precision == "int8" for precision in precisions(result)] == [slow == 0, slow == 1]


def test_outputs_that_vary_little_get_a_smaller_default_budget():
    model = parsed("(float[4, 32] x) => (float[4, 8] y) { y = Gemm(x, w, b) }", w=matrix(32, 8), b=np.full(8, 25, "f"))
    assert quantized(model, rows(32))[0].max_error == pytest.approx(0.5 / 25, rel=0.2)


def test_a_core_with_no_fpu_gets_integer_inputs_and_outputs_and_no_float_between_layers():
    model = residual_cnn()
    result, made = quantized(model, pictures(24), NO_FPU)
    assert [(x.name, x.type.tensor_type.elem_type) for x in (*made.graph.input, *made.graph.output)] == [
        ("x", TensorProto.INT8),
        ("logits", TensorProto.INT8),
    ]
    makers = {node.output[0]: node.op_type for node in made.graph.node}
    computing = [node for node in made.graph.node if "uantizeLinear" not in node.op_type and node.op_type != "Relu"]
    assert {makers[name] for node in computing for name in node.input} == {"DequantizeLinear"}
    assert error(made, model, pictures(16, seed=1), result.integer_ports) < 0.04


SHARED_WEIGHTS = "(float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }"
FORMS = {
    "old opset": parsed(
        "(float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, w) y = Softmax(a) }", 7, w=matrix(32, 32)
    ),
    "shared weights": parsed(SHARED_WEIGHTS, w=matrix(32, 32)),
    "scaled Gemm": parsed(
        "(float[4, 32] x) => (float[4, 8] y) { y = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b) }",
        w=matrix(8, 32),
        b=matrix(1, 8),
    ),
    "constant on the left": parsed(
        "(float[4, 32] x) => (float[4, 32] y) { a = MatMul(v, x) y = MatMul(a, w) }", v=matrix(4, 4), w=matrix(32, 32)
    ),
    "an output that is read again, and an index": parsed(
        "(float[4, 32] x) => (float[4, 32] a, float[4, 32] y, int64[1] n) "
        "{ a = MatMul(x, w) y = MatMul(a, v) n = Shape<end=1>(y) }",
        w=matrix(32, 32),
        v=matrix(32, 32, seed=1),
    ),
    "a branch": parsed(
        """(float[4, 32] x) => (float[4, 32] y) {
            a = MatMul(x, w) top = ReduceMax<keepdims=0>(x) c = Greater(top, limit)
            y = If(c) <then_branch = t () => (float[4, 32] p) { p = Add(a, x) },
                       else_branch = e () => (float[4, 32] q) { q = MatMul(a, w) }> }""",
        w=matrix(32, 32),
        limit=np.array(-100, "f"),
    ),
    "transposed and grouped convolutions": parsed(
        "(float[4, 32] x) => (float[1, 6, 64] y) { a = Unsqueeze(x, zero) b = ConvTranspose<strides=[2]>(a, v) "
        "c = Relu(b) y = Conv<group=2>(c, w) }",
        zero=np.array([0]),
        v=matrix(4, 8, 2),
        w=matrix(6, 4, 1),
    ),
    "concatenated and split": parsed(
        "(float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, w) b = Sigmoid(x) c = Concat<axis=1>(a, b) "
        "d, e = Split<axis=1, num_outputs=2>(c) f = Mul(d, e) y = MatMul(f, v) }",
        w=matrix(32, 32),
        v=matrix(32, 32, seed=1),
    ),
}


@ANY_TARGET
@pytest.mark.parametrize("form", FORMS)
def test_models_of_many_forms_stay_near_their_floats(form, target):
    result, made = quantized(FORMS[form], rows(32), target)
    assert {layer.precision for layer in result.layers if layer.weight_bits} == {"int8"}
    assert [x.name for x in made.graph.output] == [x.name for x in FORMS[form].graph.output]
    assert 0 < error(made, FORMS[form], rows(16, seed=1), result.integer_ports) < 0.06


@pytest.mark.parametrize("target", [VNNI_LIKE, NO_FPU])
@pytest.mark.parametrize(("opset", "pins"), [(21, {}), (18, {"z": "int16"})])
def test_onnx_runtime_opens_int8_files_of_opset_21_with_its_optimisations_on(target, opset, pins):
    model = parsed(
        """(float[1, 3, 12, 12] x) => (float[1, 8, 4] y, float[1, 6, 6, 8] t, float[1, 8, 4] z) {
            a = Conv(x, w) p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a) r = Relu(p) c = Conv(r, k)
            t = Transpose<perm=[0, 2, 3, 1]>(r) f = Reshape(c, shape) h = Relu(f) m = MatMul(h, v) y = Add(m, b)
            z = MatMul(y, u) }""",
        opset,
        **{"w": matrix(8, 3, 1, 1), "k": matrix(8, 8, 1, 1), "v": matrix(36, 4), "b": matrix(4), "u": matrix(4, 4)},
        shape=np.array([1, 8, 36]),
    )
    result, made = quantized(model, pictures(24), target, pins=pins)
    assert [x.version for x in made.opset_import] == [21]
    assert error(made, model, pictures(8, seed=1), result.integer_ports) < 0.06
    # Without VNNI its sums may saturate, so only the shapes are certain.
    assert outputs(made, pictures(1), result.integer_ports, optimised=True)["y"].size == 32


def test_weights_on_the_left_of_a_product_are_quantised_on_a_computer_too():
    assert [x.precision for x in quantized(FORMS["constant on the left"], rows(16), AVX2)[0].layers] == ["int8"] * 2
    model = parsed("(float[4, 32] x) => (float[4, 4] y) { t = Transpose(x) y = MatMul(x, t) }")
    assert "only those with weights gain" in quantized(model, rows(16), AVX2)[0].warnings[0]


@pytest.mark.parametrize("rows_of_it", ["4", "n"])
def test_scores_are_not_lost_beside_the_boxes_that_an_output_joins_them_to(rows_of_it):
    model = parsed(
        f"""(float[{rows_of_it}, 32] x) => (float[8, {rows_of_it}] y) {{
            boxes = MatMul(x, w) a = MatMul(x, v) scores = Sigmoid(a) c = Concat<axis=1>(boxes, scores)
            y = Transpose(c) }}""",
        w=matrix(32, 4) * 100,
        v=matrix(32, 4, seed=1),
    )
    result, made = quantized(model, rows(32), NO_FPU)
    new = rows(8, seed=1)
    found, exact = outputs(made, new, result.integer_ports)["y"], outputs(model, new)["y"]
    assert np.abs(found - exact).reshape(8, 8, 4)[:, 4:].max() < 0.05


def test_an_error_that_drowns_the_differences_between_samples_is_pointed_out():
    model = parsed(
        "(float[4, 32] x) => (float[4, 1] y) { y = Gemm(x, w, b) }", w=matrix(32, 1) / 4, b=np.float32([1000])
    )
    assert any("differs by only" in warning for warning in quantized(model, rows(32), NO_FPU)[0].warnings)
    assert not quantized(model, rows(32), AVX2)[0].warnings


@pytest.mark.parametrize("hard", range(8))
def test_the_budget_holds_on_all_of_a_few_samples_whichever_is_the_hard_one(hard):
    """One sample lies where the sigmoids are steep, and the others where they are flat."""
    model = parsed("(float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, w) y = Sigmoid(a) }", w=matrix(32, 32) * 50)
    solve, samples = np.linalg.pinv(matrix(32, 32) * 50), rows(8)
    samples = [
        {"x": np.float32((x["x"] if k == hard else 200 * np.sign(x["x"])) @ solve)} for k, x in enumerate(samples)
    ]
    assert error(quantized(model, samples, max_error=0.02)[1], model, samples) <= 0.02


def test_long_names_do_not_outweigh_the_weights():
    x, w, y = (letter * 300 for letter in "xwy")
    model = parsed(f"(float[4, 32] {x}) => (float[4, 32] {y}) {{ {y} = MatMul({x}, {w}) }}", **{w: matrix(32, 32)})
    result, _ = quantized(model, [{x: sample["x"]} for sample in rows(16)], NO_FPU)
    assert result.after.bytes < result.before.bytes


def test_weights_that_layers_share_are_stored_once():
    assert len([x for x in stored_arrays(quantized(FORMS["shared weights"], rows(16))[1], np.int8) if x.ndim]) == 1


def test_a_float16_file_with_external_data_keeps_the_types_of_its_inputs_and_outputs(tmp_path):
    model = parsed(SHARED_WEIGHTS.replace("float", "float16"), w=np.float16(matrix(32, 32)))
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m.onnx", save_as_external_data=True)
    samples = [{"x": np.float16(sample["x"])} for sample in rows(16)]
    _, made = quantized(open_model(tmp_path / "m.onnx"), samples)
    assert (list(made.graph.input), list(made.graph.output)) == (list(model.graph.input), list(model.graph.output))
    assert 0 < error(made, model, samples) < 0.04


def test_a_detector_is_judged_before_its_selection():
    graph = """(float[4, 32] x) => (float[1, n] y) {
        a = MatMul(x, w) c = Greater(a, zero) f = Reshape(c, flat) b = Compress(a, f) y = Unsqueeze(b, z) }"""
    model = parsed(graph, w=matrix(32, 32), zero=np.array(0, "f"), flat=np.array([-1]), z=np.array([0]))
    result, _ = quantized(model, rows(64))
    assert precisions(result) == ["int8"]
    assert "before they are selected" in result.warnings[0]


def test_memory_does_not_grow_with_the_number_of_samples(tmp_path):
    model = parsed("(float[64, 64] x) => (float[64, 1] y) { y = MatMul(x, w) }", w=matrix(64, 1))

    def peak(count):
        np.savez(tmp_path / "samples.npz", np.random.default_rng(0).standard_normal((count, 64, 64), np.float32))
        tracemalloc.start()
        try:
            quantizer(model, tmp_path / "samples.npz").choose(None, {}, silent)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) < peak(80) + 0.1 * 320 * 64 * 64 * 4


def test_a_report_that_raises_cancels_the_work():
    def report(activity, *_):
        if activity == "Probing layers":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantizer(FORMS["shared weights"], rows(8), report=report)


def test_what_cannot_be_quantised_is_refused_with_its_cause():
    model = FORMS["shared weights"]
    with pytest.raises(UserError, match="already quantised"):
        quantizer(quantized(model, rows(8))[1], rows(8))
    with pytest.raises(UserError, match="no float32 convolution or matrix product"):
        quantizer(parsed("(float[4, 32] x) => (float[4, 32] y) { y = Relu(x) }"), rows(8))
    with pytest.raises(UserError, match="only 3 samples"):
        quantizer(model, rows(3))
    with pytest.raises(UserError, match=r"sample \d+: .* 'a' holds a NaN"):
        quantizer(
            parsed("(float[4, 32] x) => (float[4, 8] y) { a = Log(x) y = MatMul(a, w) }", w=matrix(32, 8)), rows(8)
        )
    with pytest.raises(UserError, match=r"no layer 'b' to pin.*'a', 'y'"):
        quantized(model, rows(8), pins={"b": "float"})
    with pytest.raises(UserError, match="not nan"):
        quantized(model, rows(8), max_error=float("nan"))
