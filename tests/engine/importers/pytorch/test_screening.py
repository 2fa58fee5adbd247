"""Opening a file runs nothing from it. Each file here would only create a marker, in the test's own folder."""

import contextlib
import copy
import io
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.pytorch_files import members_of, pytorch, saved, write_members
from tilewright.errors import UserError
from tilewright.graph import evaluate_values
from tilewright.importers.load import load_graph
from tilewright.importers.pytorch import conversion, converter

GRAPH, WEIGHTS, CONSTANTS = "models/model.json", "data/weights/model_weights_config.json", "data/constants/model_"


class Marking:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.fixture(scope="module")
def layer():
    return pytorch().nn.Linear(3, 2)


@pytest.fixture(scope="module")
def _sound(layer, tmp_path_factory):
    torch = pytorch()
    sizes = ({0: torch.export.Dim("batch", max=4)},)
    return members_of(saved(tmp_path_factory.mktemp("sound") / "a.pt2", layer, torch.ones(2, 3), dynamic_shapes=sizes))


@pytest.fixture
def members(_sound):
    return copy.deepcopy(_sound)


def torch_pickle(marker):
    pytorch().save({"weight": Marking(marker)}, stream := io.BytesIO())
    return stream.getvalue()


def code(marker):
    return f"__import__('pathlib').Path({str(marker)!r}).touch()"


def graph_of(members):
    return members[GRAPH]["graph_module"]["graph"]


def pickled_weight(members, marker):
    (entry := members[WEIGHTS]["config"]["weight"])["use_pickle"] = True
    members[f"data/weights/{entry['path_name']}"] = torch_pickle(marker)


def older_weights(members, marker):
    members["data/weights/model.pt"] = torch_pickle(marker)


def formula(members, marker):
    graph_of(members)["tensor_values"]["input"]["sizes"][0]["as_expr"]["expr_str"] = code(marker)


def text_in_a_formula(members, marker):
    graph_of(members)["tensor_values"]["input"]["sizes"][0]["as_expr"]["expr_str"] = f"Max({code(marker)!r}, 1)"


def call(target, **arguments):
    def add(members, marker):
        given = {name: {"as_string": str(marker)} if x is None else x for name, x in arguments.items()}
        inputs = [{"name": name, "arg": argument, "kind": 1} for name, argument in given.items()]
        graph_of(members)["nodes"].append({"target": target, "inputs": inputs, "outputs": [], "metadata": {}})

    return add


def sample_inputs(members, marker):
    members["data/sample_inputs/model.pt"] = torch_pickle(marker)


def stored_object(members, marker):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members[f"{CONSTANTS}constants_config.json"]["config"]["thing"] = entry
    members["data/constants/opaque_obj_0"] = pickle.dumps(Marking(marker))


def guard(members, marker):
    members[GRAPH]["guards_code"].append(f"L['input'].size()[0] > 0 and {code(marker)} is None")


def imported_module(members, marker):
    marker.with_name("marking.py").write_text(f"{code(marker)}\nmake = list")
    signature = members[GRAPH]["graph_module"]["module_call_graph"][0]["signature"]
    context = {"default_factory_module": "marking", "default_factory_name": "make", "dict_context": ["y"]}
    leaves = json.loads(signature["out_spec"])[1:]
    tree = {"type": "collections.defaultdict", "context": context, "children_spec": leaves}
    signature["out_spec"] = json.dumps([1, tree])


def argument_name(members, marker):
    members[GRAPH]["graph_module"]["module_call_graph"][0]["signature"]["forward_arg_names"] = [f"input={code(marker)}"]


def tensor_name(members, marker):
    name = f"_ = {code(marker)}; linear"
    members[GRAPH] = json.loads(json.dumps(members[GRAPH]).replace('"linear"', json.dumps(name)))


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "marker"
    sys.modules.pop("marking", None)


@pytest.mark.parametrize(
    "change",
    [
        *(pickled_weight, older_weights, formula, text_in_a_formula),
        *(sample_inputs, stored_object, guard, imported_module),
    ],
)
def test_each_file_would_have_pytorchs_own_loader_run_its_code(members, marker, change):
    change(members, marker)
    with contextlib.suppress(Exception):
        torch = pytorch()
        torch.export.load(write_members(marker.with_name("a.pt2"), members)).module()(torch.ones(2, 3))
    assert marker.exists()


@pytest.mark.parametrize(
    "change",
    [
        *(pickled_weight, older_weights, formula, text_in_a_formula),
        call("torch.os.mkdir", path=None),
        call("torch.save", obj={"as_int": 1}, f=None),
        call("torch.ops.aten.save.default", item={"as_int": 1}, filename=None),
        call("torch.ops.aten.from_file.default", filename=None, shared={"as_bool": True}, size={"as_int": 1}),
        call("torch.ops.aten.manual_seed.default", seed={"as_int": 1}),
        call("torch.ops.aten.add.__class__"),
        call("_operator.call", a={"as_operator": "torch.os.mkdir"}, b=None),
        call("torch.ops.higher_order.wrap_with_autocast", a={"as_operator": "torch.os.mkdir"}),
        call("torch.ops.aten.relu.default", self={"as_custom_obj": {"name": "thing", "class_fqn": "a.b"}}),
    ],
)
def test_code_that_the_graph_needs_is_refused(members, marker, change):
    change(members, marker)
    with pytest.raises(UserError, match=r"could run code|has no tensor operator"):
        converter.convert(write_members(marker.with_name("a.pt2"), members), marker.parent)
    assert not marker.exists()


def test_code_that_the_graph_does_not_need_is_passed_over(members, marker, layer):
    for change in (sample_inputs, stored_object, imported_module, argument_name, tensor_name):
        change(members, marker)
    members["data/aotinductor/model/model.so"] = b"no library"
    converter.convert(write_members(marker.with_name("a.pt2"), members), marker.parent)
    x = np.float32([[1, 2, 3]])
    result = evaluate_values(load_graph(marker.with_name(converter.MODEL), {"input": x.shape}), {"input": x})
    np.testing.assert_allclose(result["output_0"], layer(pytorch().from_numpy(x)).detach(), atol=1e-5)
    assert not marker.exists()


def test_a_guard_is_only_parsed(members, marker):
    guard(members, marker)
    converter.convert(write_members(marker.with_name("a.pt2"), members), marker.parent)
    with pytest.raises(UserError, match="cannot be worked out"):
        load_graph(marker.with_name(converter.MODEL))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda members: members.pop(GRAPH), "holds no program"),
        (lambda members: members.update({"data/aotinductor/m/m.so": members.pop(GRAPH)}), "AOTInductor"),
        (lambda members: members.update({GRAPH: b"{"}), "damaged"),
        (lambda members: members.pop("data/weights/weight_0"), "damaged"),
        (lambda members: members.update({"data/weights/weight_0": bytes(4)}), "damaged"),
        (lambda members: members.update({"data/weights/weight_0": b""}), "has no data"),
        (lambda members: graph_of(members)["nodes"][0]["inputs"][0].update(arg={"as_int": "one"}), "damaged"),
    ],
)
def test_a_damaged_archive_is_explained(members, tmp_path, change, cause):
    change(members)
    with pytest.raises(UserError, match=cause):
        converter.convert(write_members(tmp_path / "a.pt2", members), tmp_path)


def test_without_the_extra_a_program_gets_the_command_that_adds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_PACKAGES", ("torch", "a_package_that_is_absent"))
    with pytest.raises(UserError, match=r"needs the extra 'torch'; install it with: .*torch"):
        load_graph(write_members(tmp_path / "a.pt2", {"archive_format": b"pt2"}))
