"""An export appears whole or not at all, and replaces only what an export wrote."""

import json

import pytest

from tests.engine.build.models import HOST
from tests.processes import PYTHON, limited, run
from tilewright.build.folder import publish, staging_area
from tilewright.build.package import require_exportable
from tilewright.errors import UserError

OLD, NEW = {"model.h": "old", "old.so": "old"}, {"model.h": "new", "new.so": "new"}

KILLED_AT_A_RENAME = """
import itertools, os, pathlib, sys
from tests.engine.build.test_folder import NEW, write
for last in itertools.count():
    if not os.fork():
        renames = itertools.count()
        sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == last and os.kill(os.getpid(), 9))
        write(pathlib.Path(sys.argv[1], str(last), "package"), NEW)
        os._exit(0)
    if os.wait()[1] == 0:
        print(last)
        break
"""


def write(folder, texts):
    with staging_area(folder) as staging:
        for name, text in texts.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_text(text)
        publish([staging / name for name in texts], {"format": 1, "tilewright": "0"}, folder)


def contents(folder):
    return {path.name: path.read_text() for path in folder.rglob("*") if path.is_file() and path.stem != "manifest"}


def test_a_second_export_replaces_the_first_and_keeps_the_users_files(tmp_path):
    write(tmp_path / "package", OLD)
    (tmp_path / "package/notes.txt").write_text("mine")
    write(tmp_path / "package", NEW)
    assert contents(tmp_path / "package") == NEW | {"notes.txt": "mine"}
    assert [path.name for path in tmp_path.iterdir()] == ["package"]


@pytest.mark.parametrize("name", ["model.h", "new.so", "manifest.json"])
def test_a_file_that_the_user_wrote_or_changed_is_never_replaced(name, tmp_path):
    write(tmp_path, OLD)
    (tmp_path / name).write_text('{"format": 1}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=f"would replace .*{name}"):
        write(tmp_path, NEW)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_links_and_a_manifest_that_lists_files_elsewhere_lead_to_no_loss(tmp_path):
    write(tmp_path / "other", OLD)
    write(tmp_path / "package", OLD)
    manifest = json.loads((tmp_path / "package/manifest.json").read_text())
    manifest["files"]["../other/old.so"] = manifest["files"]["old.so"]
    (tmp_path / "package/manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "package/new.so").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"would replace new\.so"):
        write(tmp_path / "package", NEW)
    (tmp_path / "package/new.so").unlink()
    write(tmp_path / "package", NEW)
    assert contents(tmp_path / "other") == OLD


def test_files_in_folders_are_replaced_alike_and_never_through_a_link(tmp_path):
    write(package := tmp_path / "package", OLD | {"src/m4/old.a": "old", "examples/main.c": "old"})
    (package / "examples/mine.c").write_text("mine")
    write(package, NEW | {"examples/main.c": "new"})
    assert contents(package) == NEW | {"main.c": "new", "mine.c": "mine"} and not (package / "src").exists()
    (package / "examples").rename(tmp_path / "elsewhere")
    (package / "examples").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"would replace examples/other\.c"):
        write(package, NEW | {"examples/other.c": "new"})
    write(package, NEW)
    assert contents(tmp_path / "elsewhere") == {"main.c": "new", "mine.c": "mine"}


def test_a_taken_name_or_a_file_for_a_folder_is_refused_before_any_work(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(UserError, match=r"would replace CMakeLists\.txt"):
        require_exportable(tmp_path, "model", HOST)
    with pytest.raises(UserError, match="which is a file"):
        require_exportable(tmp_path / "CMakeLists.txt", "model", HOST)
    require_exportable(tmp_path / "new", "model", HOST)
    assert contents(tmp_path) == {"CMakeLists.txt": "mine"}


@pytest.mark.parametrize("earlier", [None, OLD])
def test_a_kill_at_any_rename_leaves_a_whole_package_or_no_manifest_and_the_next_export_clears_up(earlier, tmp_path):
    folders = [tmp_path / str(n) / "package" for n in range(20)]
    for folder in folders if earlier else ():
        write(folder, earlier)
    kills = int(run(*PYTHON, KILLED_AT_A_RENAME, tmp_path).stdout)
    assert 3 <= kills < len(folders)
    for folder in folders[:kills]:
        assert folder.exists() == bool(earlier)
        assert not (folder / "manifest.json").exists() or contents(folder) == earlier
        write(folder, NEW)
        assert contents(folder) == NEW
        assert {path.name for path in folder.parent.rglob("*")} == {"package", "manifest.json", *NEW}


def test_a_full_disk_gives_a_message_and_keeps_the_earlier_package(tmp_path):
    write(tmp_path / "package", OLD)
    script = """if True:
        import pathlib, sys
        from tests.engine.build.models import HOST, compiled, perceptron
        from tests.engine.build.models import export_compiled
        from tilewright import UserError
        try:
            export_compiled([compiled(perceptron(sizes=(300, 300))[0])], HOST, 1, pathlib.Path(sys.argv[1]), "model")
        except UserError as error:
            print(error)
    """
    result = run(*limited(fsize=100_000), *PYTHON, script, tmp_path / "package")
    assert "cannot export to" in result.stdout, result.stderr
    assert (contents(tmp_path / "package"), len(list(tmp_path.iterdir()))) == (OLD, 1)
