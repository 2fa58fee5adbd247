"""A real sshd on loopback, which plays an Arm computer by running its programs under qemu-user.

The runner for x86 differs only in its C library, which would take another minute to build.
"""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import tilewright
from tests.engine.devices.boards.kit import BODIES, ends, integer_product, load, needs, scaled
from tests.engine.tuning.tuning_kit import after, tune
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright.devices.boards import ssh
from tilewright.devices.boards.connection import Connection
from tilewright.devices.catalogue import find_device
from tilewright.errors import UserError
from tilewright.planning.context import Context
from tilewright.targets.profiles import load_target
from tilewright.workers.worker import DeviceLost, WorkerLost

SSHD = "/usr/sbin/sshd"
pytestmark = needs("ssh", "ssh-keygen", SSHD, "qemu-aarch64")
ARM = load_target("aarch64-linux")

# Each host's name says what its login does. No binfmt_misc is needed: `exec` is given to qemu-user by hand.
LOGIN = """#!/bin/sh
export HOME={folder}/home XDG_CACHE_HOME= PATH={folder}/arm:$PATH
SSH_ORIGINAL_COMMAND=$(echo "$SSH_ORIGINAL_COMMAND" | sed "s/'exec /'exec qemu-aarch64 -cpu cortex-a72 /")
case $PLAYS in
old) export PATH={folder}/old:$PATH;;
chatty) printf 'Welcome: \\300 system: none';;
full) HOME=/dev/null;;
esac
exec sh -c "$SSH_ORIGINAL_COMMAND"
"""


class Server:
    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        for key in ("host", "user", "stranger"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        self._script("login", LOGIN.format(folder=folder))
        self._script("arm/uname", "#!/bin/sh\necho Linux aarch64")
        self._script("old/uname", "#!/bin/sh\necho Linux armv6l")
        # ssh finds the user's configuration through the password file, and not through HOME.
        self._script("bin/ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"')
        for name, key in (("known", "host"), ("changed", "stranger")):
            (folder / name).write_text(f"[127.0.0.1]:{self.port} {(folder / f'{key}.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            f"PidFile none\nStrictModes no\nUsePAM yes\nAcceptEnv PLAYS\nForceCommand {folder}/login\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nKexAlgorithms curve25519-sha256\n"
        )
        hosts = {
            **{name: f"SetEnv PLAYS={name}" for name in ("old", "full")},
            "chatty": "SetEnv PLAYS=chatty\nRemoteCommand tmux attach\nRequestTTY force",
            "unknown": f"UserKnownHostsFile {folder}/none",
            "changed": f"UserKnownHostsFile {folder}/changed",
            "locked": "PubkeyAuthentication no",
            "*": f"HostName 127.0.0.1\nPort {self.port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
            f"IdentityAgent none\nUserKnownHostsFile {folder}/known\nGlobalKnownHostsFile none",
        }
        (folder / "ssh_config").write_text("".join(f"Host {name}\n{text}\n" for name, text in hosts.items()))

    def _script(self, name, text):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def start(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # which its service makes, and only root's sshd needs
        log = self.folder / "log"
        log.write_text("")
        self._process = subprocess.Popen([SSHD, "-D", "-f", self.folder / "sshd_config", "-E", log])
        while "listening" not in log.read_text():
            assert self._process.poll() is None, log.read_text()
            time.sleep(0.05)

    def logins(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def cut(self):
        """Ends every connection, and no program that one has started."""
        for process in self.logins():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()

    def stop(self):
        self.cut()
        self._process.kill()
        self._process.wait()


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("ssh"))
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{server.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        yield server
    server.stop()


@pytest.fixture
def bench():
    bench = find_device("ssh:pi", ARM).open(ARM, 1)
    with closing(bench.connection):
        yield bench


def test_a_model_is_tuned_with_nothing_on_the_computer_but_one_runner(server, workers, records):
    context = Context(workers, records, ARM, 1, "ssh:pi")
    trials = tune(context, integer_product(), after(4)).trials
    assert len(trials) >= 4
    assert {(trial.status, trial.details["unit"], trial.key.device) for trial in trials} == {
        ("ok", "seconds", context.device.identity)
    }
    assert all(0 < trial.seconds < 100 for trial in trials)  # and so not in the monitor's ticks
    uploaded = [path for path in (server.folder / "home").rglob("*") if path.is_file()]
    assert {path.name.partition("-")[0] for path in uploaded} == {"runner"}


def test_a_library_runs_on_all_the_computers_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.workers.pool.usable_cores", lambda: [0])
    with tilewright.load(write_dense(tmp_path / "dense.onnx"), target="aarch64-linux", device="ssh:pi") as model:
        assert_is_dense_of(model.run(dense_input())["y"], dense_input())
        assert model.export(tmp_path / "out")["max_threads"] == os.cpu_count()
    tested = tilewright.self_test(tmp_path / "out", device="ssh:pi")
    assert (tested.passed, tested.output) == (True, "passed")


def test_a_kernel_that_faults_hangs_or_is_wrong_costs_one_trial(bench):
    case = scaled()
    for body, status, words in (("reads no memory", "crashed", "bad access"), ("hangs", "timeout", "too long")):
        with pytest.raises(WorkerLost, match=words) as lost:
            load(bench, case, ARM, BODIES[body]).check()
        assert lost.value.status == status
    assert "differ" in load(bench, case, ARM, BODIES["does nothing"]).check().fault
    assert load(bench, case, ARM).check().fault == ""


def test_a_broken_connection_costs_no_trial_and_leaves_no_runner_behind(server, bench):
    kernel = load(bench, scaled(), ARM)
    kernel.check()
    runners = [process for process in server.logins() if process.name() == "qemu-aarch64"]
    server.cut()
    assert kernel.time(0) > 0
    assert kernel.check().fault == ""
    assert runners
    assert all(map(ends, runners))


def test_a_computer_that_stays_away_is_reported_with_the_words_of_ssh(server):
    route = ssh.route("pi", find_device("ssh:pi", ARM).runner, ARM)
    with closing(Connection(replace(route, comeback=0))) as connection:
        server.stop()
        try:
            with pytest.raises(DeviceLost, match=r"pi has gone: .*refused.*`ssh pi`"):
                connection.attempt(lambda monitor: monitor.checksum(0, 1))
        finally:
            server.start()


def test_what_a_login_prints_or_starts_does_no_harm():
    assert find_device("ssh:chatty", ARM).identity == find_device("ssh:pi", ARM).identity


@pytest.mark.parametrize(
    ("host", "target", "words"),
    [
        ("unknown", "aarch64-linux", r"Host key verification failed.*`ssh unknown` logs in"),
        ("changed", "aarch64-linux", r"Host key verification failed"),
        ("locked", "aarch64-linux", r"Permission denied"),
        ("full", "aarch64-linux", r"cannot use full: mkdir"),
        ("old", "aarch64-linux", r"Linux armv6l, and the runner needs Linux on x86-64, or on Armv7"),
        ("pi", "x86-64-v3", r"give --target aarch64-linux"),
        ("pi", "cortex-m4", r"give --target aarch64-linux"),
        ("pi", "aarch64-linux-dotprod", r"its CPU lacks instructions"),
        ("", "aarch64-linux", r"names no host"),
        ("-oProxyCommand=false", "aarch64-linux", r"names no host"),
    ],
)
def test_a_refusal_names_its_cause(server, host, target, words):
    with pytest.raises(UserError, match=words):
        find_device(f"ssh:{host}", load_target(target))
    assert not (server.folder / "none").exists()


@pytest.mark.parametrize(
    ("cores", "best"),
    [
        (["fp asimd evtstrm crc32 cpuid"], "aarch64-linux"),
        (["fp asimd asimdrdm asimddp"], "aarch64-linux-dotprod"),
        (["fp asimd asimddp sve svei8mm i8mm bf16"], "aarch64-linux-i8mm"),
        (["fp asimd asimddp", "fp asimd"], "aarch64-linux"),
    ],
)
def test_the_target_that_is_suggested_has_the_instructions_of_every_core(cores, best):
    assert ssh.best_target({"Features": cores}, "aarch64") == best


def test_more_threads_than_cores_are_refused(workers):
    with pytest.raises(UserError, match=f"give --threads {os.cpu_count()} or fewer"):
        find_device("ssh:pi", ARM).slots(workers, os.cpu_count() + 1)
