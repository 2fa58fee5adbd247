"""The examples in the README and the docs work as written, but with short budgets."""

import re
import shlex
import shutil

import click
import pytest
from click.testing import CliRunner

import tilewright
from tests.processes import ROOT
from tests.small_models import write_dense
from tilewright_app import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = ["command-line.md", "custom-rules.md", "python.md", "records.md", "scheduling.md", "tuning.md"]
"""The other pages need a display, a device or a model of the reader's own, so their examples are only parsed."""

BUDGET = 0.5


def examples(page):
    """Each Python block as text, and each `tilewright` command as a list of arguments."""
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
        if language == "python":
            yield code
        elif language in ("sh", "bash", "shell", "console"):
            lines = re.findall(r"^(?:\$ )?(?:uv run )?tilewright\b(.*)", code.replace("\\\n", ""), re.MULTILINE)
            yield from (shlex.split(re.split(r" [|>&]", line)[0], comments=True) for line in lines)


def parse(arguments):
    command, context = cli.tilewright, None
    arguments = arguments if arguments[:1] and arguments[0] in cli.COMMANDS else ["studio", *arguments]
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        name, command, arguments = command.resolve_command(context or click.Context(command), arguments)
    command.make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_parses_and_every_link_leads_somewhere(page):
    for example in examples(page):
        compile(example, page.name, "exec") if isinstance(example, str) else parse(example)
    links = re.findall(
        r"\]\((?!\w+:)([^)#]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", RUN)
def test_the_examples_run_in_order(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dense(tmp_path / "model.onnx")
    shutil.copy(ROOT / "resources/tilewright_resources/rules/row_panels.py", tmp_path)
    tune, names = tilewright.Model.tune, {}
    monkeypatch.setattr(tilewright.Model, "tune", lambda model, budget, **options: tune(model, BUDGET, **options))
    found = list(examples(ROOT / "docs" / name))
    assert found
    for example in found:
        if isinstance(example, str):
            exec(example, names)
        else:
            brief = ["--budget", str(BUDGET)] * (example[0] in ("tune", "bench"))
            result = CliRunner().invoke(cli.tilewright, [*example, *brief], catch_exceptions=False)
            assert result.exit_code == 0, (example, result.output)
