"""What other people's programs rely on. A line here may be added to, and nothing on it ever changed or removed."""

import functools
import inspect
import json

import click
import numpy as np
import pytest
from click.testing import CliRunner

import tilewright
import tilewright.onnx_backend
from tests.small_models import dense_input, write_dense
from tilewright_app import cli

MACHINE = "target device threads precision"
CALLS = {
    "load": f"path shapes cut_inputs cut_outputs {MACHINE} db signature",
    "from_tensors": f"inputs outputs constants name {MACHINE} db",
    "describe": "path node tensor signature",
    "build_project": "path budget update trust output db",
    "quantize": "path samples output max_error layers target",
    "quantize_weights": "path output bits block_size keep",
    "register_rule": "name",
    "self_test": "folder target device cc",
    "Model.tune": "self budget schedule_rules",
    "Model.run": "self positional named",
    "Model.check": "self inputs tolerance",
    "Model.check_against": "self other samples tolerance",
    "Model.overview": "self inputs budget",
    "Model.profile": "self inputs budget",
    "Model.reset": "self",
    "Model.rewind": "self length",
    "Model.export": "self folder name",
    "Model.history": "self",
    "Model.compare": "self first second",
    "Model.go_back": "self number",
    "Model.close": "self",
    "Kernel.state": "self schedule",
    "Kernel.loops": "self schedule explain",
    "Kernel.measure": "self schedule",
    "Kernel.pin": "self schedule",
    "Schedule": "variant steps",
    "Schedule.to_json": "self",
    "Schedule.to_python": "self",
    "State.apply": "self steps",
    "Target.lanes": "self",
    "Annotate": "stage loop annotation",
    "CacheRead": "stage readers scope",
    "CacheWrite": "stage scope",
    "ComputeAt": "stage host loop",
    "ComputeInline": "stage",
    "ComputeRoot": "stage",
    "FollowFusedSplit": "stage loop source_stage source_loops level",
    "FollowSplit": "stage loop source_stage source_loop levels",
    "Fuse": "stage loops",
    "Pragma": "stage name value",
    "Reorder": "stage loops",
    "Rfactor": "stage loop",
    "Split": "stage loop factors",
    "StorageAlign": "stage axis factor offset",
    "Tensorize": "stage loop intrinsic",
    "te.placeholder": "shape dtype name",
    "te.compute": "shape value name",
}
"""The leading parameters of each."""

NAMES = """
    UserError UnsupportedModel IllegalStep Model.inputs Model.outputs Model.kernels Kernel.schedule Schedule.from_json
    Model.signatures Model.settled
    onnx_backend.prepare onnx_backend.run_model onnx_backend.run_node onnx_backend.supports_device
    te.axis te.sum te.prod te.max te.min te.reduce te.scan te.scatter te.checked te.select te.all_of te.pick te.const
    te.clip te.minimum te.maximum te.remainder te.power te.floor te.ceil te.round te.trunc te.sqrt te.exp te.log te.tanh
    te.erf te.sin te.cos te.atan te.leading_zeros
"""

OF_A_MODEL = (
    "--shape --typical --max-size --context --state --cut-input --cut-output --signature "
    "--target --device --threads --precision --db"
)
OF_IMAGES = "--resize --channels --normalize --mean --std"
FILTERS = "--model --workload --status --run"
FLAGS = {
    "studio": f"{OF_A_MODEL} --rules --schedule-rule --cc",
    "inspect": f"{OF_A_MODEL} --json --nodes --node --tensor --loops",
    "quantize": f"{OF_A_MODEL} --samples --output --weights --block-size --max-error --layer --json "
    "--resize --channels --normalize --mean --std",
    "tune": f"{OF_A_MODEL} --budget --export --name --package --pin --rules --schedule-rule --cc --json",
    "run": f"{OF_A_MODEL} --inputs --outputs --cc --json",
    "overview": f"{OF_A_MODEL} --budget --inputs --pin --cc --json",
    "profile": f"{OF_A_MODEL} --budget --inputs --cc --json",
    "bench": f"{OF_A_MODEL} --against --budget --inputs --cc --json",
    "check": f"{OF_A_MODEL} --against --inputs --tolerance {OF_IMAGES} --cc --json",
    "plan": f"{OF_A_MODEL} --capacity --budget --pin --json",
    "export": f"{OF_A_MODEL} --output -o --name --package --pin --cc --json",
    "history": f"{OF_A_MODEL} --compare --go-back --leave --json",
    "selftest": "--target --device --cc --json",
    "build": "--budget --update --trust --output --db --json",
    "records list": f"{FILTERS} --limit --db --json",
    "records export": f"{FILTERS} --db --json",
    "records import": "--db --json",
    "devices": "--json",
    "devices list": "--json",
    "devices add": "--target --json",
    "devices test": "--target --json",
    "devices log": "",
    "devices forget": "",
    "firmware": "--output -o --baud --cc",
}


def under(prefix, keys):
    return " ".join(f"{prefix}.{key}" for key in keys.split())


TENSOR = "name dtype shape quantization"
KERNEL = """workload label names shapes count flops bytes time first_time measured stale trials rule pinned share
    share_of_peak finding schedule.variant schedule.steps"""
FIGURES = f"unit latency measured flops {under('kernels', KERNEL)}"
POOLS = under("pools", "name kind limit bytes lower_bound")
ENTRY = f"""number kind created model {MACHINE} latency unit measured library_bytes workspace_bytes constant_bytes
    folder imported in_use has_plan"""
USAGE = "bytes parts limit excess fit left_out"
KEYS = {
    "tune MODEL --budget 0.1": f"""{MACHINE} elapsed reason trials statuses.ok export
        {under("models", f"name first_latency added_error {FIGURES}")}""",
    "inspect MODEL": f"""model {MACHINE} nodes fits {FIGURES} {POOLS}
        {under("inputs", TENSOR)} {under("outputs", TENSOR)}""",
    "run MODEL --inputs in.npz --outputs out.npz": f"model {MACHINE} added_error {under('outputs', TENSOR)}",
    "bench MODEL --budget 0.01": f"""model {MACHINE} speedup added_error
        {under("timings.tilewright", "median fastest slowest runs")}""",
    "overview MODEL --budget 0.01": f"""model {MACHINE} unit latency basis obstacle rival rival_latency speedup no_rival
        install agrees outputs.error no_comparison fits library_bytes {under("layers", "kind time share calls")}
        {under("ram", USAGE)} {under("flash", USAGE)} disturbed next_step.action next_step.reason""",
    "profile MODEL --budget 0.01": f"""model {MACHINE} unit total in_model method findings layers.kind
        {under("calls", "name nodes label kind workload time share finding")}""",
    "check MODEL": f"""model agrees reference tolerance first nodes
        {under("outputs", "node op_type tensor error agrees float64_error reference_float64_error")}""",
    "check MODEL --against MODEL --inputs in.npz": f"""model agrees reference samples tolerance error cosine top1
        worst_sample {under("outputs", "name error cosine least_cosine top1 worst")}""",
    "plan MODEL": f"planner seconds fits steps {POOLS} {under('buffers', 'name pool offset bytes')}",
    "export MODEL --output out": f"""format library max_threads pools models.name
        {under("models.inputs", "name dtype shape")} {under("models.outputs", "name dtype shape")}""",
    "history MODEL": ENTRY,
    "history MODEL --compare 1 0": f"{under('first', ENTRY)} {under('second', ENTRY)} speedup changes unchanged",
    "selftest out": "passed where output",
    "records list": """id model label workload isa device threads precision status seconds unit rule error created
        schedule stale""",
    "records export r.json": "workloads trials duplicates",
    "records import r.json": "workloads trials duplicates",
    "devices": "name description identity unit",
    "devices test": "works log",
}


def public(name):
    return functools.reduce(getattr, name.split("."), tilewright)


def test_the_public_python_names_are_those_listed():
    listed = [*CALLS, *NAMES.split()]
    assert {name.partition(".")[0] for name in listed} == {*tilewright.__all__, "onnx_backend"}
    assert {name[3:] for name in listed if name.startswith("te.")} == set(tilewright.te.__all__)
    assert all(public(name) is not None for name in listed)


@pytest.mark.parametrize(("name", "parameters"), CALLS.items())
def test_a_public_call_keeps_its_parameters(name, parameters):
    own = inspect.signature(public(name)).parameters
    kept = [key for key in own if key in parameters.split()]
    by_place = [key for key in kept if own[key].kind is not inspect.Parameter.KEYWORD_ONLY]
    assert kept == parameters.split() and list(own)[: len(by_place)] == by_place


def test_the_commands_and_flags_are_those_listed():
    def flags(command, *path):
        for name in command.list_commands(None) if isinstance(command, click.Group) else ():
            yield from flags(command.get_command(None, name), *path, name)
        if path and (command.params or not isinstance(command, click.Group)):
            yield " ".join(path), {flag for p in command.params if isinstance(p, click.Option) for flag in p.opts}

    assert dict(flags(cli.tilewright)) == {name: set(listed.split()) for name, listed in FLAGS.items()}


def keys_in(document, prefix=""):
    """With a dot between levels. An array's elements count as the array itself."""
    if isinstance(document, list):
        return {key for element in document for key in keys_in(element, prefix)}
    inner = document.items() if isinstance(document, dict) else ()
    return {key for name, value in inner for key in (prefix + name, *keys_in(value, f"{prefix}{name}."))}


def test_each_command_keeps_its_json_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dense(tmp_path / "MODEL.onnx")
    np.savez("in.npz", dense_input())
    missing = {}
    for line, promised in KEYS.items():
        arguments = [*line.replace("MODEL", "MODEL.onnx").split(), "--json"]
        result = CliRunner().invoke(cli.tilewright, arguments, catch_exceptions=False)
        missing[line] = set(promised.split()) - keys_in(json.loads(result.stdout))
    assert missing == {line: set() for line in KEYS}
