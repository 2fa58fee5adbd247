"""Kills a tuning with an export at random moments: half from its first instant to its last, half amid its search.

python -m tests.benchmarks.many_kills [KILLS] [SEED]
"""

import hashlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.kills import kill_and_check, start_tuning, wait_for_a_trial
from tests.small_models import write_long_running

BUDGET = 5


def assert_whole_or_absent(folder):
    if (folder / "manifest.json").exists():
        for name, digest in json.loads((folder / "manifest.json").read_bytes())["files"].items():
            assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest


def main(kills=100, seed=0):
    """The first run and the last are left to finish. The first tells how long a run takes on this machine."""
    rng, kept, searching, length = random.Random(seed), set(), 0, BUDGET
    with tempfile.TemporaryDirectory() as name:
        db, out = Path(name) / "records.db", Path(name) / "out"
        model = write_long_running(Path(name) / "waves.onnx", rows="rows")
        for number in range(kills + 2):
            shape, started, killed = f"x={10 + number // 5}x48", time.monotonic(), 0 < number <= kills
            budget = 600 if killed and number % 2 else BUDGET
            process = start_tuning(model, db, "--shape", shape, "--budget", budget, "--export", out)
            if budget > BUDGET:
                wait_for_a_trial(process, db, len(kept))
                time.sleep(rng.uniform(0, 3))
            elif killed:
                time.sleep(rng.uniform(0, length))
            else:
                assert process.wait() == 0, process.communicate()
                length = time.monotonic() - started
            earlier, kept = kept, kill_and_check(process, db)
            assert earlier <= kept
            searching += killed and earlier < kept
            assert_whole_or_absent(out)
    print(f"{kills} kills with seed {seed}, {searching} of them after that run's first trial:", end=" ")
    print(f"{len(kept)} trials kept, none lost, no orphan, and the next run exported")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
