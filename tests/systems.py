"""The tests that Windows or macOS cannot run, by the start of their ids under `tests/`."""

import sys

import pytest

LINUX_ONLY = {
    "reads ELF files, or links as Linux does": (
        "app/cli/test_build.py::test_a_lock_describes_another_host",
        "app/cli/test_commands.py::test_records_carry_a_tuning",
        "app/cli/test_history.py::test_going_back_gives_an_exports_bytes",
        "app/studio/test_history.py::test_two_exports_are_compared",
        "engine/back_ends/gpu/test_libraries.py",
        "engine/back_ends/gpu/test_mock_driver.py",
        "engine/back_ends/gpu/test_opencl_devices.py",
        "engine/build/test_hollow.py",
        "engine/build/test_package.py",
        "engine/build/test_versions.py::test_the_file_has_one_copy",
        "engine/codegen/c/test_portable.py",
        "engine/intrinsics/test_amx.py",
        "engine/memory/test_accesses.py",
        "engine/planning/test_pipeline.py::test_programs_that_fill_one_cache",
    ),
    "uses /proc, affinity masks or Linux's limits": (
        "app/cli/test_build.py::test_a_read_only_copy",
        "engine/build/test_processes.py",
        "engine/build/test_surroundings.py",
        "engine/targets/test_processors.py",
        "engine/workers/test_workers.py::test_a_worker_is_kept_on",
    ),
    "needs a Linux computer to talk to": ("engine/devices/boards/test_ssh.py",),
    "follows the docs, whose commands are Linux's": ("test_docs.py",),
}
NOT_ON_WINDOWS = {
    "forks, or sends a signal": (
        "app/cli/test_nothing_lost.py",
        "app/studio/test_session.py",
        "app/studio/test_window.py::test_the_command_opens_a_model",
        "engine/api/test_project.py::test_a_kill_between",
        "engine/build/test_folder.py",
        "engine/build/test_preparing.py",
        "engine/workers/test_workers.py::test_a_worker_ignores_ctrl_c",
    ),
    "uses POSIX's shell, terminals, links or permissions": (
        "app/cli/test_boards.py",
        "app/cli/test_build.py::test_a_person_at_a_terminal",
        "app/cli/test_build.py::test_nothing_that_a_project_names",
        "app/studio/test_citizen.py::test_a_view_that_cannot_be_saved",
        "app/studio/test_projects.py",
        "app/studio/test_quantize.py",
        "engine/api/test_project.py::test_a_folder_that_is_reached",
        "engine/api/test_project.py::test_a_save_changes_only",
        "engine/devices/boards/test_serial_port.py",
        "engine/records/test_connection.py::test_a_read_only_folder",
        "engine/test_cache.py::test_many_large_entries",
        "engine/test_extras.py",
        "engine/workers/test_workers.py::test_only_a_yielding_worker",
    ),
    "names a file as Windows does not allow": (
        "engine/records/test_connection.py::test_sqlite_opens_the_address",
        "engine/records/test_database.py::test_another_connection_sees",
    ),
}


def _skip_for(node):
    lacking = {"linux": {}, "darwin": LINUX_ONLY}.get(sys.platform, LINUX_ONLY | NOT_ON_WINDOWS)
    name = node.nodeid.removeprefix("tests/")
    return next((f"it {reason}" for reason, starts in lacking.items() if name.startswith(starts)), None)


class Module(pytest.Module):
    """A file that is skipped whole is not imported."""

    def collect(self):
        if reason := _skip_for(self):
            pytest.skip(reason, allow_module_level=True)
        return super().collect()


def skip_what_this_system_lacks(items):
    for item in filter(_skip_for, items):
        item.add_marker(pytest.mark.skip(_skip_for(item)))


def require_linux(reason):
    """For a helper that many tests call."""
    if sys.platform != "linux":
        pytest.skip(f"it {reason}")
