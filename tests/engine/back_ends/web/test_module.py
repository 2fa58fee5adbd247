"""The exported ES module, as a program in Node calls it."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.engine.back_ends.web.conftest import CONTEXT, HOSTILE
from tests.small_models import assert_is_dense_of, dense_input
from tests.tiny_decoders import all_logits
from tilewright.api.exported import read_package, self_test
from tilewright.tensor import DType


def test_the_package_holds_the_module_its_types_and_programs(package):
    scripts = {"zoo.mjs", "zoo.d.mts", "example.mjs", "example.html", "selftest.mjs"}
    assert {file.name for file in package.iterdir()} == {"zoo.wasm", "manifest.json", "report.md", *scripts}
    assert all(file.purpose for file in read_package(package).files)
    report = (package / "report.md").read_text("utf-8")
    assert "kernels checked on Node" in report and "not checked" not in report
    said = subprocess.run(["node", package / "example.mjs"], capture_output=True, text=True, check=True).stdout
    assert "y [ 3, 40 ] 0" in said and "logits" in said


def test_outputs_are_right_and_outlive_later_runs(script):
    x = dense_input(3)
    code = """
        const { run } = zoo, offset = Float32Array.of(7, ...x).subarray(1), { y } = run({ x: offset });
        assert.ok(y instanceof Float32Array);
        assert.deepEqual(y.shape, [3, 40]);
        run([new Float32Array(x.length)]);
        for (let n = 0; n < 400; n++) zoo.model("decoder"); // which grows the memory
        assert.deepEqual(run(new Map([["x", offset]])).y, y);
        assert.equal(zoo.profile({ x: offset }).filter(({ step, seconds }) => step && seconds >= 0).length, 1);
        console.log(JSON.stringify([...y]));
    """
    assert_is_dense_of(np.float32(script(code, x=x.ravel().tolist())).reshape(3, 40), x)


def test_every_type_has_its_typed_array(script):
    code = """
        const model = zoo.model("types"), given = {};
        for (const { name, Type } of model.inputs) {
          const bytes = new Uint8Array(3 * Type.BYTES_PER_ELEMENT).map((_, n) => (name === "bool" ? n > 1 : 200 - n));
          given[name] = new Type(bytes.buffer);
        }
        const back = model.run({ ...given, uint8: Uint8ClampedArray.from(given.uint8) });
        for (const name in given) assert.deepEqual(back[`${name}_back`], given[name].reverse());
        console.log(JSON.stringify(model.inputs.map(({ name }) => [name, given[name].constructor.name])));
    """
    kinds = dict(script(code))
    assert kinds.keys() == {dtype.value for dtype in DType}
    assert [kinds[x] for x in ("bool", "float16", "int64")] == ["Uint8Array", "Uint16Array", "BigInt64Array"]


def test_any_name_is_only_a_name(script):
    code = """
        const [a, b, c, d] = names, pair = (x, y) => Object.fromEntries([[x, floats(1, 2, 3)], [y, floats(4, 5, 6)]]);
        const there = zoo.model("names_in").run(pair(a, b));
        assert.deepEqual(Object.entries(there), [[c, floats(3, 2, 1)], [d, floats(6, 5, 4)]]);
        assert.deepEqual(zoo.model("names_out").run(there), pair(a, b));
        assert.throws(() => zoo.model("names_in").run({ [b]: floats(1, 2, 3) }), /'__proto__' is missing/);
        assert.throws(() => zoo.model("names_out").run({ [d]: floats(1, 2, 3) }), /'constructor' is missing/);
    """
    script(code, names=HOSTILE)


def test_wrong_inputs_are_refused_by_name(script):
    script(r"""
        const x = new Float32Array(3 * 48);
        const refuses = (inputs, name, message) => assert.throws(() => zoo.run(inputs), { name, message });
        refuses({}, "TypeError", /'dense' takes the inputs \["x"\], but 'x' is missing/);
        refuses({ x, z: x }, "TypeError", /has none named 'z'/);
        refuses(x, "TypeError", /by name, but was given Float32Array/);
        refuses([x, x], "TypeError", /was given 2 arrays/);
        refuses({ x: new Float64Array(144) }, "TypeError", /'x' must be float32, as Float32Array, but is Float64Array/);
        refuses({ x: [...x] }, "TypeError", /but is Array/);
        refuses({ x: null }, "TypeError", /but is Null/);
        refuses({ x: x.subarray(1) }, "RangeError", /'x' must have shape \[3, 48\], but has 143 elements/);
        refuses({ x: { data: x, shape: [48, 3] } }, "RangeError", /but has \[48, 3\]/);
        refuses({ x: { data: x, shape: "3x48" } }, "TypeError", /shape of input 'x'/);
        assert.throws(() => zoo.model("toString"), /has no model 'toString'; it has dense, types/);
    """)


def test_sizes_come_from_shapes_or_from_lengths(script):
    script(r"""
        const grid = zoo.model("grid"), plane = zoo.model("plane");
        const x = floats(1, 2, 3, 4, 5, 6), b = floats(10, 20, 30);
        const { y } = grid.run({ x, b });
        assert.deepEqual([y, y.shape], [floats(11, 22, 33, 14, 25, 36), [2, 3]]);
        assert.deepEqual(plane.run({ x: y }).y.shape, [2, 3]);
        assert.deepEqual(plane.run({ x: { data: x, dims: [3, 2] } }).y.shape, [3, 2]);
        assert.throws(() => plane.run({ x }), /'x' must have shape \[h, w\], but its length does not tell h/);
        assert.throws(() => plane.run({ x: { data: x, shape: [6, 1] } }), /h is 6 in input 'x', but its range is 1..4/);
        assert.throws(() => plane.run({ x: { data: x, shape: [2, 4] } }), /has 6 elements, and not 8/);
        assert.throws(() => grid.run({ x, b: floats(1, 2, 3, 4) }), /'x' must have shape \[h, w\], but has 6 elements/);
        const other = { x: { data: x, shape: [3, 2] }, b: { data: b, shape: [3] } };
        assert.throws(() => grid.run(other), /w is 2 in input 'x', but 3 in input 'b'/);
    """)


def test_a_size_may_depend_on_data_and_a_status_is_an_error(script):
    script("""
        const found = zoo.model("found"), lookup = zoo.model("lookup"), x = floats(1, 2, 3, 4);
        const { y } = found.run({ x: floats(0, 5, 0, 0, 1, 0) });
        assert.deepEqual([y, y.shape], [BigInt64Array.of(1n, 4n), [1, 2]]);
        assert.deepEqual(found.run({ x: new Float32Array(6) }).y.shape, [1, 0]);
        const isRefused = (e) => e instanceof RunError && e.status === 1 && /lies outside/.test(e.message);
        for (const far of [4n, 1n << 32n])
          assert.throws(() => lookup.run({ x, at: BigInt64Array.of(0n, far) }), isRefused);
        assert.deepEqual(lookup.run({ x, at: BigInt64Array.of(-1n, 1n) }).y, floats(4, 2));
    """)


def test_each_copy_of_a_model_has_its_own_state_and_seed(script):
    script("""
        const total = zoo.model("total"), other = total.model(), x = floats(1, 2, 3);
        total.run({ x });
        assert.deepEqual(other.run({ x }).y, floats(2, 4, 6));
        assert.deepEqual(total.run({ x }).y, floats(4, 8, 12));
        total.reset();
        assert.deepEqual(total.run({ x }).y, floats(2, 4, 6));
        assert.throws(() => total.rewind(0), /has no context/);

        const noise = zoo.model("noise");
        const draw = (seed) => (seed && noise.seed(seed), noise.run([new Float32Array(4)]).y);
        const first = draw(5);
        assert.notDeepEqual(draw(), first);
        assert.notDeepEqual(draw(5n + (1n << 40n)), first);
        assert.deepEqual(draw(5n), first);
    """)


def test_a_decoder_appends_rewinds_and_fills_up(script, package):
    code = """
        const model = zoo.model("decoder");
        const feed = (...ids) => [...model.run({ input_ids: BigInt64Array.from(ids, BigInt) }).logits];
        feed(3, 1, 4, 9);
        model.rewind(3);
        assert.throws(() => model.rewind(4), /has filled 3 positions, so it cannot keep 4/);
        assert.throws(() => feed(...Array(context - 2).fill(1)), { status: 16, message: /rewind or reset/ });
        console.log(JSON.stringify(feed(2)));
        assert.deepEqual([model.length, model.context], [4, context]);
        model.reset();
        assert.equal(model.length, 0);
    """
    expected = all_logits(package.with_name("decoder.onnx"), np.array([[3, 1, 4, 2]]))[0, -1]
    np.testing.assert_allclose(script(code, context=CONTEXT), expected, atol=1e-4)


def test_it_loads_from_any_source_and_names_a_wrong_one(script):
    script("""
        const bytes = (await import("node:fs")).readFileSync("zoo.wasm");
        const headers = { "content-type": "application/wasm" };
        const sources = ["zoo.wasm", bytes, WebAssembly.compile(bytes), new Response(bytes)];
        sources.push(new Response(bytes, { headers }));
        for (const source of sources) assert.ok((await load(source)).checkWeights());
        await assert.rejects(load(new Response("", { status: 404 })), /cannot fetch .*404/);
        await assert.rejects(load(new Response("<html>")), /cannot compile zoo.wasm/);
        await assert.rejects(load(bytes.subarray(0, 8)), /not the zoo.wasm that was exported with this module/);
    """)


@pytest.mark.parametrize("damage", [None, "weights", "expectation"])
def test_the_self_test_sees_damage(package, tmp_path, damage):
    folder = shutil.copytree(package, tmp_path / "copy")
    if damage == "weights":
        data = bytearray((folder / "zoo.wasm").read_bytes())
        size = json.loads((folder / "manifest.json").read_bytes())["owned_pools"][0]["bytes"]
        data[-size // 2] ^= 1
        (folder / "zoo.wasm").write_bytes(data)
    elif damage:
        (folder / "selftest.mjs").write_text((folder / "selftest.mjs").read_text().replace('"seed": 1,', '"seed": 2,'))
    result = self_test(folder)
    said = {None: "passed", "weights": "the weights are damaged", "expectation": "dense: y[0] is"}[damage]
    assert (result.passed, result.where) == (not damage, "in Node") and said in result.output
