"""A Dask cluster as a device. Each of its workers offers one device as a resource, and runs one job at a time on it.

Jobs go on to a worker process of our own on that machine, so a crash or a hang never reaches Dask. They return
results and nothing else: only the engine writes the database.
"""

import contextlib
import functools
import logging
import pickle
import socket
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.compiler_digest import compiler_digest
from tilewright.devices.catalogue import find_device
from tilewright.devices.device import Device
from tilewright.errors import UserError
from tilewright.extras import how_to_install
from tilewright.targets import Target, usable_cores
from tilewright.temporary import lasting_folder
from tilewright.workers.pool import MOST_WORKERS, Workers
from tilewright.workers.slots import Claims, Slot, share_cores
from tilewright.workers.worker import DeviceLost, Process, Result, Worker, WorkerLost

if TYPE_CHECKING:
    import distributed

RESOURCE = "tilewright"
"""A worker offers its CPU as `tilewright=1`, and any other device as `tilewright:NAME=1`."""

_CONNECT_SECONDS = 10
_RETURN_SECONDS = 5
"""How long a lost worker may take to come back, as one that Dask's nanny restarts does."""


@dataclass(frozen=True)
class _Offer:
    address: str
    resource: str
    device: Device
    host: str
    cores: tuple[int, ...]


class Cluster(Device):
    """The largest group of like devices among the workers that can run the target."""

    def __init__(self, name: str, client: "distributed.Client", target: Target, owned: contextlib.ExitStack) -> None:
        """It takes over what `owned` would close, unless it raises."""
        self.name, self._client = name, client
        found = [self._ask(address, resource, target) for address, resource in _offering(client, _CONNECT_SECONDS)]
        groups: dict[Device, list[_Offer]] = {}
        for offer in (answer for answer in found if isinstance(answer, _Offer)):
            groups.setdefault(offer.device, []).append(offer)
        if not groups:
            causes = "; ".join(str(answer) for answer in found) or f"start one with --resources {RESOURCE}=1"
            raise UserError(f"no worker of the cluster '{name}' can run target '{target.name}': {causes}")
        offers = max(groups.values(), key=lambda group: (len(group), group[0].device.identity))
        self._device, self.identity = offers[0].device, offers[0].device.identity
        self.unit, self.exact, self.runs_programs = self._device.unit, self._device.exact, self._device.runs_programs
        unused = f"; {len(found) - len(offers)} of another kind left out" if len(found) > len(offers) else ""
        self.description = f"{len(offers)} Dask workers on {self.identity}{unused}"
        self._remotes = [_Remote(self, offer) for offer in offers]
        self._claims = {offer.host: Claims() for offer in offers}
        self._target, self._lock, self._owned = target, threading.Lock(), owned.pop_all()

    def __reduce__(self) -> tuple[Any, ...]:
        """On a worker, the cluster is that worker's own device."""
        return pickle.loads, (pickle.dumps(self._device),)

    def slots(self, workers: Workers, threads: int) -> Sequence[Slot]:
        slots: list[Slot] = []
        for host, claims in self._claims.items():
            remotes = [remote for remote in self._remotes if remote.offer.host == host]
            here = host == socket.gethostname()
            slots += share_cores(remotes, remotes[0].offer.cores, threads, workers.claims if here else claims)
        return slots

    def close(self) -> None:
        self._owned.close()

    def submit(self, offer: _Offer, function: Callable[..., Result], *arguments: Any) -> Result:
        """Raises WorkerLost if that worker leaves the cluster first."""
        places = {"workers": [offer.address], "resources": {offer.resource: 1}}
        try:
            future = self._client.submit(function, *arguments, pure=False, **places)
            while True:
                try:
                    result: Result = future.result(timeout=1)
                except TimeoutError:
                    if offer.address not in self._client.nthreads():
                        future.cancel()
                        raise
                else:
                    return result
        except Exception as error:
            raise WorkerLost("interrupted", f"the Dask worker {offer.address} was lost") from error

    def interrupt(self, offer: _Offer) -> None:
        with contextlib.suppress(Exception):  # a worker that is gone has stopped already
            self._client.run(_interrupt, workers=[offer.address], callback_timeout=2)

    def replace(self, remote: "_Remote") -> None:
        """Moves a lost worker's slot to a new worker of the same kind on the same machine."""
        old, deadline = remote.offer, time.monotonic() + _RETURN_SECONDS
        while time.monotonic() < deadline and self._client.status == "running":
            with self._lock, contextlib.suppress(OSError):
                taken = {other.offer.address for other in self._remotes if other is not remote}
                for address, resource in _offering(self._client):
                    new = None if address in taken else self._ask(address, resource, self._target)
                    if isinstance(new, _Offer) and (new.host, new.device) == (old.host, old.device):
                        remote.offer = new
                        return
            time.sleep(0.25)
        raise DeviceLost(f"the Dask worker {old.address} has left the cluster")

    def _ask(self, address: str, resource: str, target: Target) -> _Offer | str:
        """What the worker offers, or why it cannot be used."""
        try:
            offer: _Offer = self._client.run(
                _describe, address, resource, target, compiler_digest(), workers=[address]
            )[address]
        except Exception as error:
            return f"{address}: {error}"
        return offer


@dataclass(eq=False)
class _Remote(Process):
    """Stands for the worker process on another machine."""

    cluster: Cluster
    offer: _Offer
    cores: tuple[int, ...] = ()
    lost: bool = False
    recycling: bool = False

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float) -> Result:
        if self.lost:
            self.cluster.replace(self)
        job = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        recycling, self.recycling, self.lost = self.recycling, False, True
        reply = self.cluster.submit(self.offer, _run, job, self.cores, recycling, timeout)
        self.lost = False
        result: Result
        result, error = pickle.loads(reply)
        if error is not None:
            raise error
        return result

    def pin(self, cores: Collection[int]) -> None:
        self.cores = tuple(cores)

    def recycle(self) -> None:
        self.recycling = True

    def interrupt(self) -> None:
        self.cluster.interrupt(self.offer)


def connect(address: str, target: Target) -> Cluster:
    """An existing cluster by its scheduler's address, or with none a new one on this computer's loopback."""
    try:
        import distributed
    except ImportError as error:
        raise UserError(f"--device dask needs Dask; {how_to_install('dask')}") from error
    name = f"dask:{address}" if address else "dask"
    with contextlib.ExitStack() as owned:
        scheduler = address or owned.enter_context(_local_cluster())
        try:
            client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"cannot reach the Dask scheduler '{address}': {error}; check its address") from error
        owned.callback(client.close)
        return Cluster(name, client, target, owned)


def _local_cluster() -> Any:
    import distributed

    return distributed.LocalCluster(
        n_workers=min(len(usable_cores()), MOST_WORKERS),
        threads_per_worker=1,
        resources={RESOURCE: 1},
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )


def _offering(client: "distributed.Client", patience: float = 0) -> list[tuple[str, str]]:
    """Each worker that offers a device, with its resource's name."""
    deadline = time.monotonic() + patience
    while True:
        workers = client.scheduler_info(n_workers=-1)["workers"]
        names = {
            address: [n for n in info["resources"] if n.partition(":")[0] == RESOURCE]
            for address, info in workers.items()
        }
        if workers or time.monotonic() >= deadline:
            return [(address, offered[0]) for address, offered in sorted(names.items()) if offered]
        time.sleep(0.2)


# What follows runs in Dask's workers.


def _describe(address: str, resource: str, target: Target, compiler: str) -> _Offer:
    if compiler != compiler_digest():
        raise UserError("it has another release of Tilewright; install the same one everywhere")
    device = find_device(resource.partition(":")[2] or None, target)
    return _Offer(address, resource, device, socket.gethostname(), usable_cores())


@functools.cache
def _own_worker() -> Worker:
    """It ends with this process, and removes its folder then."""
    return Worker(lasting_folder())


def _run(job: bytes, cores: tuple[int, ...], recycling: bool, timeout: float) -> bytes:
    worker = _own_worker()
    worker.pin(cores)
    if recycling:
        worker.recycle()
    try:
        function, arguments = pickle.loads(job)
        return pickle.dumps((worker.call(function, *arguments, timeout=timeout), None))
    except Exception as error:
        return pickle.dumps((None, error))


def _interrupt() -> None:
    _own_worker().interrupt()
