"""Keeps Python itself from stalling the event loop, which shares the interpreter with the engine's threads."""

import gc
import sys

SWITCH_SECONDS = 0.0003
"""Painting calls into Python hundreds of times, and each call may wait this long for an engine thread."""
COLLECTOR_THRESHOLDS = (2000, 10, 50)
"""Reading a large model makes a million lasting objects, which the usual thresholds would scan again and again."""


def favour_the_window() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(*COLLECTOR_THRESHOLDS)
    spare_what_exists()


def spare_what_exists() -> None:
    """A full collection stops every thread for as long as it scans. From now on it scans only newer objects."""
    gc.freeze()


def collect_everything() -> None:
    """For when a model has been closed, whose objects were spared."""
    gc.unfreeze()
    gc.collect()
    spare_what_exists()
