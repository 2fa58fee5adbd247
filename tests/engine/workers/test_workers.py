import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests import processes
from tests.processes import PATIENCE
from tilewright.errors import UserError
from tilewright.targets.profiles import load_target
from tilewright.workers.pool import Workers, spread
from tilewright.workers.slots import Claims, share_cores
from tilewright.workers.worker import Worker, WorkerLost


@pytest.fixture
def worker(tmp_path):
    worker = Worker(tmp_path)
    yield worker
    worker.close()


def test_a_crash_costs_one_job_and_names_its_cause(worker):
    with pytest.raises(WorkerLost, match=r"Aborted.*last words") as lost:
        worker.call(exec, "import os; os.write(2, b'last words'); os.abort()", timeout=PATIENCE)
    assert lost.value.status == "crashed"
    assert worker.call(pow, 2, 5, timeout=PATIENCE) == 32


def test_a_hang_is_timed_out(worker):
    hung = worker.call(os.getpid, timeout=PATIENCE)
    with pytest.raises(WorkerLost) as lost:
        worker.call(time.sleep, 600, timeout=0.1)
    assert lost.value.status == "timeout"
    assert not psutil.pid_exists(hung)
    assert worker.call(os.getpid, timeout=PATIENCE) != hung


def test_a_loop_that_never_ends_is_timed_out(worker):
    worker.call(os.getpid, timeout=PATIENCE)
    with pytest.raises(WorkerLost, match="no result"):
        worker.call(exec, "while True: pass", timeout=0.1)


def test_a_job_that_waits_for_its_core_is_given_more_time(worker, monkeypatch):
    worker.call(os.getpid, timeout=PATIENCE)
    monkeypatch.setattr(psutil.Process, "status", lambda _: psutil.STATUS_RUNNING)
    monkeypatch.setattr("tilewright.workers.worker._MOST_TIMEOUTS", 10_000)
    assert worker.call(time.sleep, 0.7, timeout=0.3) is None


def test_a_job_is_not_charged_for_starting_the_worker_or_loading_its_modules(worker):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.5,)

    assert worker.call(repr, SlowToLoad(), timeout=0.5) == "None"


def test_a_jobs_own_error_comes_back_as_itself_and_spares_the_worker(worker):
    pid = worker.call(os.getpid, timeout=PATIENCE)
    with pytest.raises(UserError, match="neither built in"):
        worker.call(load_target, "no-such-target", timeout=PATIENCE)
    assert worker.call(os.getpid, timeout=PATIENCE) == pid


def test_what_a_job_prints_does_not_spoil_its_reply(worker):
    assert worker.call(os.write, 1, b"noise", timeout=PATIENCE) == 5


def test_a_worker_ignores_ctrl_c_and_has_one_blas_thread(worker, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    pid = worker.call(os.getpid, timeout=PATIENCE)
    os.kill(pid, signal.SIGINT)
    assert worker.call(os.getenv, "OPENBLAS_NUM_THREADS", timeout=PATIENCE) == "1"
    assert worker.pid == pid


@pytest.mark.parametrize("yielding", [False, True])
def test_only_a_yielding_worker_has_a_lower_priority(yielding):
    with Workers(1, yielding=yielding) as workers:
        assert workers.call(os.nice, 0) == min(19, os.nice(0) + 7 * yielding)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_getaffinity")
def test_a_worker_is_kept_on_its_slots_cores():
    with Workers(1) as workers:
        (slot,) = workers.slots(2)
        assert slot.call(os.sched_getaffinity, 0, timeout=PATIENCE) == {slot.home}
        with slot.timing():
            assert slot.call(os.sched_getaffinity, 0, timeout=PATIENCE) == set(slot.cores)


def test_only_a_worker_that_has_grown_is_recycled(worker):
    pid = worker.call(os.getpid, timeout=PATIENCE)
    worker.recycle(most_bytes=100 << 20)
    assert worker.pid == pid
    worker.call(exec, "import sys; sys.ballast = b'x' * (120 << 20)", timeout=PATIENCE)
    worker.recycle(most_bytes=100 << 20)
    assert worker.call(os.getpid, timeout=PATIENCE) != pid


def test_a_busy_worker_dies_with_a_killed_parent_and_removes_its_folder():
    script = """if True:
        import ctypes, os
        from tilewright.workers.worker import shared_folder
        from tilewright.workers.pool import Workers
        workers = Workers(1)
        print(workers.call(os.getpid), workers.call(shared_folder), flush=True)
        workers.call(exec, "while True: pass", timeout=600)
    """
    with processes.start(*processes.PYTHON, script) as parent:
        pid, folder = parent.stdout.readline().split()
        child = psutil.Process(int(pid))
        time.sleep(0.2)
        parent.kill()
    deadline = time.monotonic() + PATIENCE
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert not Path(folder).exists()


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("from tilewright.workers.pool import Workers\nprint(Workers(1).call(abs, -3))\n")
    assert processes.run(sys.executable, script).stdout == "3\n"


def test_results_keep_the_order_of_their_jobs():
    told = []
    with Workers() as workers:
        results = spread(
            workers.slots(),
            lambda slot, n: slot.call(pow, 2, n, timeout=PATIENCE),
            range(9),
            lambda done, total: told.append((done, total)),
        )
    assert results == [2**n for n in range(9)]
    assert told == [(n, 9) for n in range(1, 10)]


@pytest.mark.parametrize(("cores", "threads"), [(2, 1), (2, 2), (4, 2), (8, 2), (3, 2), (1, 1), (2, 4)])
def test_no_slot_works_on_a_core_where_another_is_timing(cores, threads):
    class Idle:
        cores = ()

        def pin(self, cores):
            self.cores = cores

    workers = [Idle() for _ in range(min(cores, 4))]
    slots, busy, clashes = share_cores(workers, range(cores), threads, Claims()), [], []

    def occupy(claim, worker, expected):
        with claim:
            mine = set(worker.cores)
            clashes.extend(other for other in list(busy) if other & mine)
            clashes.extend([mine] * (len(mine) != expected))
            busy.append(mine)
            time.sleep(0.0005)
            busy.remove(mine)

    def drive(slot, worker):
        for _ in range(30):
            occupy(slot.working(), worker, 1)
            occupy(slot.timing(), worker, min(threads, cores))

    drivers = [threading.Thread(target=drive, args=pair) for pair in zip(slots, workers, strict=True)]
    for driver in drivers:
        driver.start()
    for driver in drivers:
        driver.join()
    assert not clashes


def test_an_urgent_claim_jumps_the_queue():
    claims, order = Claims(), []

    def wait(name):
        with claims.claim([0], urgent=name == "urgent"):
            order.append(name)

    with claims.claim([0]):
        waiters = [threading.Thread(target=wait, args=(name,)) for name in ("patient", "urgent")]
        for waiter in waiters:
            waiter.start()
            while len(claims._claims) < 2 + waiters.index(waiter):
                time.sleep(0.001)
    for waiter in waiters:
        waiter.join()
    assert order == ["urgent", "patient"]


def test_large_arrays_reach_a_worker_whole_in_any_order_of_storage():
    table = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
    arrays = [table, table.T, table[::2, ::3]]
    with Workers(1) as workers:
        for sent, received in zip(arrays, workers.call(list, arrays), strict=True):
            np.testing.assert_array_equal(received, sent)
