import json
import shutil
import subprocess

import onnx
import pytest
from onnx import TensorProto, helper

from tests.small_models import write_dense, write_text
from tests.tiny_decoders import running_sum, with_grouped_queries
from tilewright.api.model import export_models, open_models
from tilewright.api.options import Machine, Source
from tilewright.api.session import Session
from tilewright.tensor import DType

HOSTILE = ["__proto__", 'a "b" \\ `${c}` */ </script>', "constructor", "\u2028é 0"]
CONTEXT = 8


@pytest.fixture(scope="session", autouse=True)
def _node():
    if not shutil.which("node"):
        pytest.skip("Node is not installed")


def _copies(path, pairs):
    """Each input comes back in reverse. `pairs` has its name, the output's, and their type."""
    info = {name: helper.make_tensor_value_info(name, kind, [3]) for *names, kind in pairs for name in names}
    nodes = [helper.make_node("Gather", [x, "order"], [y]) for x, y, _ in pairs]
    order = helper.make_tensor("order", TensorProto.INT64, [3], [2, 1, 0])
    graph = helper.make_graph(nodes, path.stem, *([info[pair[side]] for pair in pairs] for side in (0, 1)), [order])
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def _sources(folder):
    def text(name, graph, **shapes):
        return Source(write_text(folder / f"{name}.onnx", graph), shapes)

    types = [(x.value, f"{x.value}_back", helper.np_dtype_to_tensor_dtype(x.numpy)) for x in DType]
    a, b, c, d = HOSTILE
    return [
        Source(write_dense(folder / "dense.onnx", rows=3)),
        Source(_copies(folder / "types.onnx", types)),
        Source(_copies(folder / "names_in.onnx", [(a, c, TensorProto.FLOAT), (b, d, TensorProto.FLOAT)])),
        Source(_copies(folder / "names_out.onnx", [(c, a, TensorProto.FLOAT), (d, b, TensorProto.FLOAT)])),
        text("grid", "(float[h,w] x, float[w] b) => (float[h,w] y) { y = Add(x, b) }", x=(range(1, 5), range(2, 9))),
        text("plane", "(float[h,w] x) => (float[h,w] y) { y = Neg(x) }", x=(range(1, 5), range(2, 9))),
        text("lookup", "(float[4] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }"),
        text("found", "(float[6] x) => (int64[1,n] y) { y = NonZero(x) }"),
        text("noise", "(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }"),
        Source(running_sum(folder / "total.onnx"), states={"hn": "h"}),
        Source(with_grouped_queries(folder / "decoder.onnx"), positions=CONTEXT),
    ]


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """The library "zoo", beside the files of its models."""
    folder = tmp_path_factory.mktemp("web")
    with Session(folder / "records.db") as session:
        export_models(open_models(session, _sources(folder), Machine("wasm32")), folder / "my zoo #ü", "zoo")
    return folder / "my zoo #ü"


@pytest.fixture
def script(package):
    """Runs JavaScript that has `assert`, `zoo`, the module's exports and these values, and gives what it prints."""

    def run(code, **values):
        start = 'import assert from "node:assert/strict"; import { load, RunError } from "./zoo.mjs";'
        start += "const zoo = await load(), floats = (...x) => Float32Array.from(x);"
        start += "".join(f"const {name} = {json.dumps(value)};" for name, value in values.items())
        done = subprocess.run(
            ["node", "--input-type=module"],
            input=start + code,
            cwd=package,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "null")

    return run
