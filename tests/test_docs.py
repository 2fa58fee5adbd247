"""Every code block of the README and the docs runs as written, page by page and in order, but with short budgets.

A block of output or prose is fenced as `text`. A command that cannot run here is listed in NOT_RUN.
"""

import importlib.util
import os
import re
import shlex
import signal
import sys
import textwrap
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import tilewright
from tests import processes
from tests.engine.build import tools
from tests.processes import ROOT
from tests.pytorch_files import convert_in_process
from tests.readers_files import INPUT, write_one_node, write_readers_files
from tilewright.api.session import precisions
from tilewright.devices.cpu import obstacle
from tilewright.importers.onnx import call
from tilewright.importers.onnx.operators import activations
from tilewright.records.connection import data_folder
from tilewright.rules import custom as rules
from tilewright.targets.profiles import load_target
from tilewright_app import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

NOT_RUN = {
    r"^(sudo apt|pip|uv pip|uv tool) install": "installs packages",
    r"^(packaging/build|dist/tilewright/install)": "builds the desktop bundle, and adds it to the user's menu",
    r"^pytest\b": "runs these tests",
    r"python -m tests\.benchmarks\.": "measures speed, for minutes",
    r"python -m tests\.engine\.importers\.onnx\.node_cases": "rewrites its page; test_node_cases.py runs the cases",
    r"\bserial:/dev/": "needs a board; test_boards.py takes the same steps with an emulated one",
    r"\bssh:": "needs another computer; test_ssh.py has a server of its own",
    r"\bSCHEDULER\b": "needs other computers; test_cluster.py has a cluster of its own",
    r"^tilewright tune .*--target cuda\b": "needs a GPU; test_libraries.py tunes on one, or on a mock",
}
"""Why each is left out. Its arguments are still parsed, if it is one of Tilewright's."""

CPU_LACKS = {r"--precision bf16": "bf16" not in precisions(load_target("host"))}

BUDGET = 0.5


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    file: str | None
    """The name under which the paragraph before it says to save it."""


def blocks(text):
    for match in re.finditer(r"^( *)```(\S*).*\n((?s:.*?))^\1```", text, re.MULTILINE):
        lead = text[: match.start()].rstrip().rpartition("\n\n")[2]
        suffix = "(?:toml|tilewright)" if match[2] == "toml" else match[2]
        named = re.search(rf"`(\w+\.{suffix})`", lead) if match[2] in ("c", "toml") else None
        yield Block(match[2] or "sh", textwrap.dedent(match[3]), named and named[1])


def commands(code):
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in code.replace("\\\n", "").splitlines())
    return [re.sub(r"^(\$ )?(uv run (--group dev )?(?!-))?", "", line) for line in lines if line]


def parse(arguments):
    command, context = cli.tilewright, None
    arguments = arguments if arguments[:1] and arguments[0] in cli.COMMANDS else ["studio", *arguments]
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        name, command, arguments = command.resolve_command(context or click.Context(command), arguments)
    command.make_context(name, arguments)


def tilewright_command(*arguments):
    result = CliRunner().invoke(cli.tilewright, arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)


class Reader:
    """Follows one page in the current folder. Each method that is named after a language runs a block of it."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._names = {"inputs": [INPUT]}
        self._unused = set()

    def follow(self, text):
        for block in blocks(text):
            assert hasattr(self, block.language), f"nothing runs a block of {block.language}; teach the Reader"
            self._unused = {name for name in self._unused if name not in block.code}
            runs_alone = "int main" in block.code or ("[[pools]]" in block.code and "[[models]]" not in block.code)
            if block.file and not runs_alone:
                self._unused.add(block.file)
            else:
                getattr(self, block.language)(block.code)
            if block.file:
                Path(block.file).write_text(block.code, "utf-8")
        assert not self._unused, "no later block uses these files"

    def text(self, _):
        pass

    def sh(self, code):
        for line in commands(code):
            words = shlex.split(line)
            if any(re.search(pattern, line) for pattern in [*NOT_RUN, *filter(CPU_LACKS.get, CPU_LACKS)]):
                if words[0] == "tilewright":
                    parse(words[1:])
            elif words[0] != "tilewright" or {"|", ">", "&&", ";"} & set(words):
                self._in_a_shell(line)
            elif words[1:] and (words[1] in cli.COMMANDS or words[1].startswith("--")) and words[1] != "studio":
                is_timed = words[1] in ("tune", "bench") or (words[1] == "build" and "--budget" in words)
                tilewright_command(*words[1:], *["--budget", str(BUDGET)] * is_timed)
            else:
                self._open_the_studio(words[1:])

    def _in_a_shell(self, line):
        """The long form of a test takes its number of cases last."""
        line = re.sub(r"^(python -m tests\..* )\d{3,}$", r"\g<1>2", line)
        paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT}
        more = {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()}
        if line.startswith("arm-none-eabi-gcc"):
            tools.run("arm-none-eabi-gcc", "--version")
        tools.run("bash", "-eo", "pipefail", "-c", line, env=os.environ | more)

    def _open_the_studio(self, arguments):
        """It makes the database once it has read the model."""
        database = data_folder() / "records.db"
        database.unlink(missing_ok=True)
        with processes.start(*processes.TILEWRIGHT, *arguments, cwd=Path.cwd()) as studio:
            while not database.exists() and studio.poll() is None:
                time.sleep(0.05)
            studio.send_signal(signal.SIGINT)
            errors = studio.communicate()[1]
        assert studio.returncode == 0 and "Traceback" not in errors, errors

    def python(self, code):
        for package in self._packages():
            self._monkeypatch.syspath_prepend(package)
        if code.startswith("@operator"):
            self._define_operator(code)
        elif "_loader import" not in code or self._runs_here:
            exec(code, self._names)

    def _define_operator(self, code):
        """The definition replaces the built-in one, and must agree with ONNX Runtime."""
        op_type = re.match(r'@operator\("(\w+)"', code)[1]
        self._monkeypatch.setitem(call.OPERATORS, ("", op_type), None)
        exec(code, dict(vars(activations)))
        tilewright_command("check", str(write_one_node(op_type)))

    def c(self, code):
        Path("main.c").write_text(code, "utf-8")
        libraries = [library for package in self._packages() for library in package.glob("lib*.so")]
        self._run(tools.build("main.c", Path.cwd() / "program", *libraries))

    def js(self, code):
        Path("main.mjs").write_text(code, "utf-8")
        tools.run("node", "main.mjs")

    def cmake(self, code):
        """It builds the page's last C program."""
        start = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app main.c)\n"
        Path("CMakeLists.txt").write_text(start + code.replace("path/to", Path.cwd().as_posix()), "utf-8")
        tools.run("cmake", "-S", ".", "-B", "build")
        tools.run("cmake", "--build", "build")
        self._run(Path.cwd() / "build" / "app")

    def toml(self, code):
        if project := tomllib.loads(code).get("project"):
            self._install(project["entry-points"])
        else:
            Path("profile.toml").write_text(code, "utf-8")
            tilewright_command("plan", "model.tflite", "--target", "profile.toml")

    def _install(self, groups):
        """A package with these entry points, whose rules must then be found."""
        (info := Path("site/theirs-1.dist-info")).mkdir(parents=True)
        (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
        ((group, entries),) = groups.items()
        (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
        for module, _, function in (place.partition(":") for place in entries.values()):
            path = Path("site", *module.split(".")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"def {function}(state, stage, target): pass")
        self._monkeypatch.syspath_prepend(Path("site").absolute())
        self._monkeypatch.setattr(rules, "_RULES", {})
        rules._load_entry_points.cache_clear()
        assert rules.rule_names() == sorted(entries)

    def _packages(self):
        return [manifest.parent for manifest in Path.cwd().glob("*/manifest.json")]

    @property
    def _runs_here(self):
        """The docs export for this target, when they do not for the host."""
        return not obstacle(load_target("x86-64-v3"))

    def _run(self, program):
        if self._runs_here:
            tools.run(program)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_readers_files(tmp_path)
    tune = tilewright.Model.tune
    monkeypatch.setattr(tilewright.Model, "tune", lambda model, budget, **options: tune(model, BUDGET, **options))
    monkeypatch.setattr(rules, "_RULES", {})
    yield Reader(monkeypatch)
    rules._load_entry_points.cache_clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_in_order(page, reader, monkeypatch):
    text = page.read_text("utf-8")
    assert 2 * len(list(blocks(text))) == len(re.findall(r"^ *```", text, re.MULTILINE))
    if "import torch" in text:
        convert_in_process(monkeypatch)
    if "--device qemu" in text:
        tools.run("qemu-system-arm", "--version")
    if "--target wasm32" in text:
        tools.run("node", "--version")
    reader.follow(text)


@pytest.mark.parametrize(
    "block",
    [
        "sh\ntilewright inspect no-such.onnx",
        "sh\ntilewright tune model.onnx --device ssh:board --no-such-flag",
        "\nfalse",
        "python\nimport tilewright; tilewright.no_such_name",
        "c\nint main(void) { return NO_SUCH_MACRO; }",
        "toml\nno_such_key = 1",
        "rust\nfn main() {}",
    ],
)
def test_a_new_example_that_does_not_work_is_noticed(block, reader):
    with pytest.raises((AssertionError, AttributeError, click.UsageError)):
        reader.follow(f"Prose.\n\n```{block}\n```\n")


def test_whatever_is_not_run_is_still_in_the_docs():
    fenced = [block.code for page in PAGES for block in blocks(page.read_text("utf-8")) if block.language == "sh"]
    lines = [line for code in fenced for line in commands(code)]
    assert [pattern for pattern in [*NOT_RUN, *CPU_LACKS] if not any(re.search(pattern, line) for line in lines)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_module_is_there(page):
    text = page.read_text("utf-8")
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", re.sub(r"```.*?```|`.*?`", "", text, flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert [name for name in re.findall(r"python -m (tests[\w.]*\w)", text) if not importlib.util.find_spec(name)] == []
