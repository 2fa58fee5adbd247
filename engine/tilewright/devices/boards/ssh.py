"""A Linux computer, such as a Raspberry Pi, reached with the system's ssh. It is sent one static runner."""

import functools
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.build.cpu_features import needed_bits, needed_features
from tilewright.devices.boards.bench import BoardBench, on_a_line
from tilewright.devices.boards.connection import Connection, Route, greet
from tilewright.devices.boards.firmware import linux_runner, statically_linked
from tilewright.devices.boards.image import warm_linker
from tilewright.devices.boards.lines import ProgramLine
from tilewright.devices.device import Bench, Device
from tilewright.errors import UserError
from tilewright.programs import NO_WINDOW
from tilewright.targets import Target, load_target
from tilewright.workers.pool import Workers
from tilewright.workers.slots import Slot

COMEBACK_SECONDS = 60.0
"""Long enough for a small computer to start again."""

_PATIENCE_SECONDS = 20.0
_IDLE_SECONDS = 30.0
_COMMAND_SECONDS = 120.0
# Nobody could answer a prompt in a worker, so an unknown host key or a password is an error.
_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=10")
# As for scp: what a configuration adds to a person's login would fail here, or be done for every connection.
_OPTIONS_OF_NO_LOGIN = ("-x", "-a", "-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no")
_FOLDER = '"${XDG_CACHE_HOME:-$HOME/.cache}/tilewright"'
_PROBE = 'echo; echo "system: $(uname -sm)"; cat /proc/cpuinfo'
_ARCHITECTURES = {
    "Linux x86_64": ("x86_64",),
    "Linux aarch64": ("aarch64", "armv7"),  # 32-bit Raspberry Pi OS has a 64-bit kernel
    "Linux armv8l": ("armv7",),
    "Linux armv7l": ("armv7",),
}
_TARGETS = {
    "x86_64": {"x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl", "x86-64-v3": ""},
    "aarch64": {"aarch64-linux-i8mm": "asimddp i8mm bf16", "aarch64-linux-dotprod": "asimddp", "aarch64-linux": ""},
    "armv7": {"armv7-linux": ""},
}
"""The best first, each with the words that /proc/cpuinfo must list for it."""


@dataclass(frozen=True)
class SshComputer(Device):
    name: str
    description: str
    host: str
    identity: str
    cores: int
    runner: str
    """The name of the file that it was sent."""

    def slots(self, workers: Workers, threads: int) -> Sequence[Slot]:
        if threads > self.cores:
            raise UserError(f"{self.host} has {self.cores} cores, not {threads}; give --threads {self.cores} or fewer")
        return on_a_line(workers.slots(1)[:1])

    def open(self, target: Target, threads: int) -> Bench:
        warm_linker(statically_linked(target))  # Each process unpacks musl, which on a slow disk outlasts a trial.
        return BoardBench(Connection(route(self.host, self.runner, target)), statically_linked(target), threads)


def connect(argument: str, target: Target) -> SshComputer:
    facts = _facts(argument)
    system = facts.get("system", ["unknown"])[-1]
    if system not in _ARCHITECTURES:
        raise UserError(f"{argument} is {system}, and the runner needs Linux on x86-64, or on Armv7 or later")
    best = best_target(facts, _ARCHITECTURES[system][0])
    if not target.backend.in_process or target.system != "linux" or target.architecture not in _ARCHITECTURES[system]:
        raise UserError(f"{argument} cannot run code for target '{target.name}': it is {system}; give --target {best}")
    runner = linux_runner(target)
    warm_linker(statically_linked(target))
    upload = f"mkdir -p {_FOLDER} && cd {_FOLDER} && cat > $$ && test $(wc -c < $$) = {runner.stat().st_size}"
    _ask(argument, f"{upload} && chmod +x $$ && mv -f $$ {runner.name}", runner.read_bytes())
    greet(route(argument, runner.name, target))
    identity, count = _identity(facts, system), len(facts.get("processor", [""]))
    description = f"{argument} over SSH: {identity}"
    if target.architecture == "aarch64" and set(needed_features(load_target(best))) - set(needed_features(target)):
        description += f", which has more instructions for int8: give --target {best}"
    return SshComputer(f"ssh:{argument}", description, argument, identity, count, runner.name)


def best_target(facts: Mapping[str, Sequence[str]], architecture: str) -> str:
    """The built-in one with the most instructions that every core has."""
    listed = [set(words.split()) for words in facts.get("Features", facts.get("flags", [""]))]
    return next(x for x, needs in _TARGETS[architecture].items() if set(needs.split()) <= set.intersection(*listed))


@functools.cache
def cores(host: str) -> int:
    return len(_facts(host).get("processor", [""]))


def _command(host: str, script: str) -> list[str]:
    """The user's login shell need not be a POSIX one."""
    return ["ssh", *_OPTIONS, *_OPTIONS_OF_NO_LOGIN, "--", host, f"sh -c {shlex.quote(script)}"]


def _advice(host: str) -> str:
    return f"check that `ssh {host}` logs in without asking anything"


def route(host: str, runner: str, target: Target) -> Route:
    script = " ".join([f"exec {_FOLDER}/{runner}", *map(str, needed_bits(target))])
    dial = functools.partial(ProgramLine, _command(host, script))
    return Route(host, dial, _advice(host), _PATIENCE_SECONDS, COMEBACK_SECONDS, _IDLE_SECONDS)


def _ask(host: str, script: str, given: bytes = b"") -> str:
    try:
        done = subprocess.run(
            _command(host, script), input=given, capture_output=True, timeout=_COMMAND_SECONDS, creationflags=NO_WINDOW
        )
    except subprocess.TimeoutExpired as error:
        raise UserError(f"{host} gave no answer in {_COMMAND_SECONDS:.0f} s; {_advice(host)}") from error
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())[-1000:].rstrip(".")
        what, advice = ("reach", _advice(host)) if done.returncode == 255 else ("use", "check its disk and its shell")
        raise UserError(f"cannot {what} {host}: {said or f'status {done.returncode}'}; {advice}")
    return done.stdout.decode(errors="replace")


def _facts(host: str) -> dict[str, list[str]]:
    if not re.fullmatch(r"[^\s\x00-\x1f-][^\s\x00-\x1f]*", host):
        raise UserError(f"'ssh:{host}' names no host; write ssh:HOST or ssh:USER@HOST, as you would for ssh itself")
    if not shutil.which("ssh"):
        raise UserError("ssh is not on the PATH; install OpenSSH's client, as `sudo apt install openssh-client` does")
    facts: dict[str, list[str]] = {}
    for key, value in re.findall(r"^([^:\n]+):(.*)$", _ask(host, _PROBE), re.MULTILINE):
        facts.setdefault(key.strip(), []).append(value.strip())
    return facts


def _identity(facts: dict[str, list[str]], system: str) -> str:
    """Arm's listing names the board if anything, and numbers the designs of its cores."""
    name = facts.get("Model", facts.get("model name", [system]))[0]
    designs = sorted(set(facts.get("CPU part", facts.get("model", []))))
    return f"{name} ({len(facts.get('processor', ['']))} cores of type {', '.join(designs) or 'unknown'})"
