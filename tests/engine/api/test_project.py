"""Reading and saving a project's files. Nothing here plans a model."""

import codecs
import json
import os
import signal
import tomllib
from dataclasses import replace

import click
import onnx
import pytest

from tests import processes
from tests.engine.importers.tflite.files import write_signatures
from tests.small_models import write_dense
from tilewright.api.flags import FLAGS, arguments
from tilewright.api.options import Held, Machine, Recipe, Source
from tilewright.api.projects.command import model_command
from tilewright.api.projects.file import ChangedOnDisk, Function, Project, Setup
from tilewright.api.projects.keys import read_keys, write_keys
from tilewright.api.projects.saving import gather, outside, save
from tilewright.api.projects.session import Opened, opened_in, session_of
from tilewright.api.projects.trust import agree, programs, unagreed
from tilewright.api.sources import read_graph
from tilewright.errors import UserError
from tilewright.quantizing.images import ImageSettings
from tilewright.targets import Pool, load_target, target_names
from tilewright_app.cli import export, options, tune

HEAD = 'format = 1\nname = "app"\n'
MODEL = '\n[[models]]\npath = "m.onnx"\n'

BY_HAND = """\
# Our wake word.
format = 1
name = "app"   # the firmware includes app.h
target = "cortex-m4"
rules = ["my rules.py"]

[[pools]]
name = "sram"
limit = 0x8000 # half of it

# The small one.
[[models]]
path = "m.onnx"
shape = ["x=2x48,4x48"]   # both batches

[[models]]
path = "sub/ü.onnx"  # retrained weekly
shape = { x = [3, 48] }
"""


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    (folder / "sub").mkdir()
    for name in ("m.onnx", "sub/ü.onnx"):
        write_dense(folder / name, "batch")
    return folder / "app.tilewright"


def opened(path, text=None):
    if text is not None:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    project = Project.read(path)
    return project, project.setup(pytest.fail, 0)


def reshaped(setup, at, rows):
    functions = list(setup.functions)
    functions[at] = replace(functions[at], source=replace(functions[at].source, shapes={"x": (rows, 48)}))
    return replace(setup, functions=tuple(functions))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_gives_its_functions_from_any_folder(path, encoding):
    _, setup = opened(path, BY_HAND.replace("\n", "\r\n").replace("sub/", "sub\\\\").encode(encoding))
    found = [(x.source.path.relative_to(path.parent).as_posix(), x.source.shapes["x"]) for x in setup.functions]
    assert found == [("m.onnx", (2, 48)), ("m.onnx", (4, 48)), ("sub/ü.onnx", (3, 48))]
    assert setup.machine.target == replace(load_target("cortex-m4"), pools=(Pool("sram", limit=32768),))
    assert (setup.machine.rule_files, setup.folder) == ((path.parent / "my rules.py",), path.parent / "out")


def test_every_flag_is_a_key_that_reads_as_the_flag_does(tmp_path):
    texts = {"shape": "x=1x2,3x4", "threads": "3", "budget": "90", "target": "cortex-m4", "device": "qemu"}
    texts |= {"typical": "x=1x2", "max-size": "a b=7", "context": "64", "state": "a b=c", "package": "zephyr"}
    texts |= dict.fromkeys(("pin", "schedule-rule"), "a b=c")
    texts |= {key: str(tmp_path / "a b") for key in ("rules", "output", "db", "samples")}
    texts |= {"resize": "crop:0.875", "channels": "bgr", "normalize": "-1..1", "mean": "1,2.5,3", "std": "2"}
    texts |= {"max-error": "2%", "layer": "a b=float", "weights": "4", "block-size": "64"}
    quantize = click.command()(click.argument("model")(options.flag("threads")(options.quantizing(lambda: None))))
    seen = set()
    for command in (export.command, tune.command, quantize):
        keys = [key for key in FLAGS if any(f"--{key}" in option.opts for option in command.params)]
        words = [word for key in keys for word in (f"--{key}", texts.get(key, "some-text"))]
        parsed = command.make_context("", ["m.onnx", *words]).params
        flagged = {FLAGS[key].field: parsed[FLAGS[key].field] for key in keys}
        numbers = {key: int(texts[key]) for key in ("threads", "context", "weights", "block-size") if key in keys}
        assert read_keys({key: texts.get(key, "some-text") for key in keys} | numbers, tmp_path) == flagged
        assert read_keys(write_keys(flagged, tmp_path), tmp_path) == flagged
        assert command.make_context("", ["m.onnx", *arguments(flagged)]).params == parsed
        seen |= {flag[2:] for option in command.params for flag in option.opts if flag.startswith("--")}
    assert seen - {"json", "export"} == set(FLAGS)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("# new\nformat = 2\nwhatever = 1\n", 2, "newer Tilewright"),
        ('format = "1"\n', 1, "write format = 1"),
        (HEAD + "threads = = 2\n" + MODEL, 3, "not valid TOML"),
        (HEAD + 'rules = [\n"a",\n', 4, "not valid TOML"),
        (HEAD + "treads = 2\n" + MODEL, 3, "use threads"),
        (HEAD + 'threads = "2"\n' + MODEL, 3, "a whole number"),
        (HEAD + "threads = true\n" + MODEL, 3, "a whole number"),
        (HEAD + "threads = 0\n" + MODEL, 3, "above 0"),
        (HEAD + 'cc = """\nthreads = 1"""\nrules = [\n  "a.py",\n  3,\n]\n' + MODEL, 5, "text in quotes"),
        (HEAD + 'cc = "gcc \'"\n' + MODEL, 3, "quotation"),
        (HEAD + 'target = "cortex-m9"\n' + MODEL, 3, "cortex-m4"),
        (HEAD + '[target]\nbase = "host"\nvector_bits = 100\n' + MODEL, 5, "power of two"),
        (HEAD + '[[pools]]\nname = "a"\n[[pools]]\nname = "b"\nlimit = "1k"\n' + MODEL, 7, "a number"),
        (HEAD + '[[pools]]\nname = "a"\nlimt = 4\n' + MODEL, 5, "use limit"),
        (HEAD + 'device = "jtag"\n' + MODEL, 3, "no device 'jtag'"),
        (HEAD + 'output = "firmware\\new"\n' + MODEL, 3, r"\\n is read as a control character; write /"),
        (HEAD + "output = 'C:\\out'\n" + MODEL, 3, "drive of Windows"),
        (HEAD + MODEL.replace("m.onnx", "sub\\best.onnx"), 5, r"\\b is read as a control character"),
        (HEAD + MODEL.replace("m.onnx", "sub\\m.onnx"), 5, "not valid TOML.*write / between folders"),
        (HEAD + MODEL + MODEL + 'shape = { x = "1x48,2x48", z = "1,2,3" }\n', 9, "pair up"),
        (HEAD + 'output = "."\n' + MODEL, 3, "folder of its own"),
        (HEAD + 'output = "sub/../.."\n' + MODEL, 3, "folder of its own"),
        (HEAD, 1, "no models"),
        (HEAD + MODEL + MODEL + "cut_output = []\n", 9, "use cut-output"),
        (HEAD + MODEL + "threads = 1\n", 6, "holds for all models"),
        (HEAD + MODEL + 'shape = { x = "2by48" }\n', 6, "not a shape"),
        (HEAD + MODEL + "shape = { x = [2.5, 48] }\n", 6, "shape"),
        (HEAD + MODEL + '\n[[models]]\nshape = "x=1x48"\n', 7, "needs the path"),
        (HEAD + MODEL + MODEL.replace("m.onnx", "gone.onnx"), 8, "no file"),
        (HEAD.encode() + b"# caf\xe9\n", 3, "UTF-8"),
    ],
)
def test_a_bad_file_is_told_with_its_line(path, text, line, cause):
    with pytest.raises(UserError, match=f"app.tilewright, line {line}[: ].*{cause}"):
        opened(path, text)


@pytest.mark.parametrize(
    ("name", "text"), [("", "format = 2\n"), ("", "my notes"), (".lock", '{"format": 2}'), (".lock", "<<<<<<< HEAD")]
)
def test_a_bad_or_newer_file_is_never_overwritten(path, name, text):
    earlier = opened(path, BY_HAND)
    (spoilt := path.with_name(path.name + name)).write_text(text)
    for how in (earlier, None):
        with pytest.raises(UserError, match=r"line 1.*not overwritten"):
            save(path, reshaped(earlier[1], 0, 9), how, overwrite=True)
    assert spoilt.read_text() == text


def test_a_save_changes_only_the_values_that_changed(path):
    written = codecs.BOM_UTF8 + BY_HAND.replace("\n", "\r\n").encode()
    earlier = project, setup = opened(path, written)
    path.chmod(0o640)
    earlier = save(path, setup, earlier)
    assert path.read_bytes() == written
    target = replace(setup.machine.target, pools=(Pool("sram", limit=4096),))
    save(path, replace(reshaped(setup, 2, 7), name="kws", machine=replace(setup.machine, target=target)), earlier)
    assert path.read_bytes().startswith(codecs.BOM_UTF8) and path.read_bytes().count(b"#") == written.count(b"#")
    assert [x for x in path.read_text("utf-8-sig").splitlines() if "#" in x and x not in project.text] == [
        'name = "kws"   # the firmware includes app.h',
        "limit = 4096 # half of it",
    ]
    table = tomllib.loads(path.read_text("utf-8-sig"))
    assert [model["shape"] for model in table["models"]] == [["x=2x48,4x48"], {"x": "7x48"}]
    assert path.stat().st_mode & 0o777 == 0o640 and b"\n" not in path.read_bytes().replace(b"\r\n", b"")


@pytest.mark.parametrize(
    "text",
    [
        BY_HAND,
        HEAD + 'shape = "x=2x48,4x48"\nmodels = [{ path = "m.onnx" }, { path = "sub/ü.onnx" }]\n',
        HEAD + MODEL + '[models.shape]\nx = "2x48"\n' + MODEL + 'shape.x = "3x48"\n[target]\nbase = "cortex-m7"\n',
    ],
)
def test_whatever_is_changed_is_read_back_also_from_another_folder(path, text):
    earlier = opened(path, text)
    (other := path.parent / "sub" / "other.tilewright").parent.joinpath("cc.sh").write_text("")
    m4, added = load_target("cortex-m4"), Source(path.parent / "m.onnx", {"x": (1, 48)}, (), ("a=b 'c'",), {"k": "r"})
    machines = [
        Machine(replace(m4, clock_hz=5e7, pools=(Pool("a"), Pool("b", "constant"))), "qemu"),
        Machine("x86-64-v3", threads=2, cc=f"'{other.parent}/cc.sh' -O1"),
        Machine(replace(load_target("host"), pools=(Pool("w", limit=9),))),
        Machine(),
    ]
    for number, (machine, place) in enumerate(zip(machines, (path, path, other, other), strict=True)):
        now = reshaped(earlier[1], -1, 10 + number)
        functions = (*now.functions[number % 2 :], *[Function(added, Held(pins={"y": "a"}))] * (number == 1))
        earlier = save(place, replace(now, machine=machine, functions=functions), earlier)
        again = opened(place)[1]
        assert again.machine == machine
        assert [(x.source.path, x.source.shapes, x.source.cut_outputs, x.held.pins) for x in again.functions] == [
            (x.source.path, x.source.shapes, x.source.cut_outputs, x.held.pins) for x in functions
        ]


def test_comments_stay_with_their_models_and_outlive_their_keys(path):
    text = BY_HAND.replace('[[models]]\npath = "sub', '# The large one.\n[[models]]\npath = "sub')
    for kept in (slice(0, 3), slice(2, 3)):
        earlier = opened(path, text)
        now = replace(reshaped(earlier[1], 0, 9), name=None)
        save(path, replace(now, functions=now.functions[kept]), earlier)
        assert '# The large one.\n[[models]]\npath = "sub' in (saved := path.read_text("utf-8"))
        assert "\n# the firmware includes app.h\n" in saved and "name" not in tomllib.loads(saved)


def test_the_signatures_that_were_saved_come_back_and_no_others(path):
    first = Source(write_signatures(path.with_name("net.tflite")))
    both = opened(path, HEAD + MODEL.replace("m.onnx", "net.tflite"))[1].functions
    assert [function.source for function in both] == [first, replace(first, signature="decode")]
    for functions in (both, both[:1], both[1:]):
        save(path, Setup(Machine(), tuple(replace(function, entry=None) for function in functions)))
        names = [[read_graph(x.source).name for x in own] for own in (opened(path)[1].functions, functions)]
        assert names[0] == names[1]


def test_a_file_that_another_program_has_changed_is_overwritten_only_on_request(path):
    earlier = opened(path, BY_HAND)
    path.write_text(theirs := BY_HAND + "# theirs\n", "utf-8")
    with pytest.raises(ChangedOnDisk):
        save(path, reshaped(earlier[1], 2, 9), earlier)
    assert path.read_text("utf-8") == theirs
    save(path, reshaped(earlier[1], 2, 9), earlier, overwrite=True)
    assert opened(path)[1].functions[2].source.shapes == {"x": (9, 48)}


SAVE = """
import os, sys, pathlib, dataclasses
from tilewright.api.projects.file import Project
from tilewright.api.projects.saving import save
project = Project.read(pathlib.Path(sys.argv[1]))
setup, synced = project.setup(print, 0), []
if sys.argv[2:]:
    os.fsync = lambda _: os.kill(os.getpid(), 9) if synced else synced.append(1)
save(project.path, dataclasses.replace(setup, name="new"), (project, setup))
"""


def test_a_kill_between_the_two_files_or_a_read_only_one_leaves_the_project_as_it_was(path):
    opened(path, BY_HAND)
    assert processes.run(*processes.PYTHON, SAVE, path, "kill").returncode == -signal.SIGKILL
    assert opened(path)[1].name == "app" and json.loads(path.with_suffix(".tilewright.lock").read_text())
    path.chmod(0o444)
    assert "read-only" in processes.run(*processes.WITHOUT_PRIVILEGE, *processes.PYTHON, SAVE, path).stderr
    assert path.read_text("utf-8") == BY_HAND


def test_a_model_outside_the_folder_is_found_from_anywhere_and_can_be_gathered(path, tmp_path):
    model, data = write_dense(tmp_path / "far.onnx"), "weights/far.data"
    (tmp_path / "weights").mkdir()
    onnx.save(onnx.load(model), model, save_as_external_data=True, location=data)
    _, setup = save(path, Setup(Machine(), (Function(Source(model), Held()),)))
    assert tomllib.loads(path.read_text())["models"] == [{"path": model.as_posix()}]
    assert gather(outside(setup, path.parent), path.parent) == {model: path.parent / "far.onnx"}
    assert onnx.load(path.parent / "far.onnx").graph == onnx.load(model).graph
    with pytest.raises(UserError, match="another file"):
        gather([write_dense(tmp_path / "m.onnx")], path.parent)
    (tmp_path / ".git").mkdir()
    save(path, Setup(Machine(), (Function(Source(model), Held()),)))
    assert tomllib.loads(path.read_text())["models"] == [{"path": "../far.onnx"}]


def test_a_folder_that_is_reached_through_a_link_has_the_same_neighbours(path, tmp_path):
    (path.parent / ".git").mkdir()
    (link := tmp_path / "link").symlink_to(path.parent / "sub")
    other = write_dense(tmp_path / "m.onnx", 3)
    for model in (path.with_name("m.onnx"), other):
        save(link / "app.tilewright", Setup(Machine(), (Function(Source(model), Held()),)))
        for folder in (link, link.resolve(), link / ".." / "sub"):
            assert opened(folder / "app.tilewright")[1].functions[0].source.path == model


def test_a_lock_describes_a_host_without_its_profiles_flags(path):
    flags = 'toolchain = { cc_flags = ["--sysroot=/home/secret"] }'
    (profile := path.with_name("own.toml")).write_text(f'base = "host"\n{flags}')
    project, _ = save(path, Setup(Machine(str(profile)), (Function(Source(path.with_name("m.onnx")), Held()),)))
    assert project.lock.computer.isa == load_target("host").isa and b"secret" not in project.lock_data


def test_a_scalar_input_is_saved_restored_and_copied_as_a_command(path):
    source = Source(path.with_name("m.onnx"), {"x": (range(1, 9), 48), "rate": ()}, typical={"x": (2, 48), "rate": ()})
    setup = Setup(Machine(), (Function(source, Held()),))
    save(path, setup)
    (restored,) = opened_in(session_of([Opened(None, None, setup)], 0), pytest.fail)
    for again in (opened(path)[1], restored.now):
        assert again.functions[0].source == Source(source.path, {"x": (range(1, 9), 48)}, typical={"x": (2, 48)})
    assert "rate" not in model_command(setup, None).replace(str(path.parent), "")


def test_unsaved_changes_outlive_a_model_that_was_taken_out_and_deleted(path):
    project, saved = opened(path, BY_HAND)
    session = session_of([Opened(project, saved, replace(saved, name="kws", functions=saved.functions[2:]))], 0)
    path.with_name("m.onnx").unlink()
    (restored,) = opened_in(session, pytest.fail)
    save(path, restored.now, (restored.project, restored.saved))
    again = opened(path)[1]
    assert (again.name, again.machine) == ("kws", saved.machine)
    assert [function.source for function in again.functions] == [saved.functions[2].source]


def test_built_in_targets_and_this_computers_devices_need_no_agreement():
    for target, device in zip(target_names(), [None, "local", "qemu", "cuda"] * 9, strict=False):
        assert programs(Machine(target, device)) == []


@pytest.mark.parametrize(
    ("keys", "file"),
    [
        ('rules = "named"', ""),
        ('cc = "sh ./named -O2"', ""),
        ('device = "qemu:named"', ""),
        ('target = "named"', 'base = "host"\ntoolchain = { zig_flags = ["-fplugin=a.so"] }\n'),
        ('target = "named"', 'base = "host"\ntoolchain = { cc_flags = ["-mllvm", "-load=a.so"] }\n'),
    ],
)
def test_an_agreement_holds_for_one_project_and_for_those_contents(path, keys, file):
    (named := path.with_name("named")).write_text(file)
    machine = opened(path, HEAD + keys + MODEL)[1].machine
    assert len(unagreed(programs(machine), path)) == 1
    agree(programs(machine), path)
    assert not unagreed(programs(machine), path) and unagreed(programs(machine), path.with_name("other.tilewright"))
    named.write_text(file.replace("a.so", "b.so") or "# more")
    assert unagreed(programs(machine), path)


@pytest.mark.parametrize("device", ["ssh:board", f"serial:{os.devnull}", "dask"])
def test_a_device_that_is_reached_through_a_program_or_a_port_needs_one(device):
    assert [program.text for program in programs(Machine(device=device))] == [f"the device {device}"]


def test_how_a_model_is_quantised_is_kept_and_follows_the_file(path):
    keys = 'samples = "sub/photos"\nmean = [104, 117.5, 123]\nstd = 2\nlayer = { "/a/Conv" = "float" }\n'
    text = f'normalize = "0..255"\nmax-error = "2%"\n[[models]]\npath = "m.onnx"\n{keys}'
    project, setup = opened(path, text)
    images = ImageSettings(normalize="0..255", mean=(104, 117.5, 123), std=(2,))
    recipe = Recipe(path.parent / "sub/photos", images, 0.02, {"/a/Conv": "float"})
    assert setup.functions[0].recipe == recipe
    save(moved := path.parent / "sub" / "moved.tilewright", setup, (project, setup))
    assert 'samples = "photos"' in moved.read_text() and opened(moved)[1].functions[0].recipe == recipe
    changed = replace(recipe, max_error=0, layers={}, images=replace(images, resize="crop"))
    save(path, replace(setup, functions=(replace(setup.functions[0], recipe=changed),)), (project, setup))
    assert opened(path)[1].functions[0].recipe == changed
