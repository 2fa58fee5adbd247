"""More memory never hurts: a larger limit or a further pool gives a plan that still fits, and is no slower."""

import random
from dataclasses import replace

import pytest

from tests.engine.back_ends.small_cores.layers import Network
from tilewright.importers.load import load_graph
from tilewright.memory.placement import Budget, place
from tilewright.memory.plan import Buffer
from tilewright.planning.context import Context
from tilewright.planning.costs import cost_in_pools
from tilewright.planning.pipeline import Planner
from tilewright.records.database import Records
from tilewright.targets import Pool, load_target
from tilewright.targets.pools import Access
from tilewright.workers.pool import Workers

M4 = load_target("cortex-m4")
ROUNDING = 1 + 1e-9


def drawn_pool(rng, name, kind, most):
    speeds = {f"{side}_bytes_per_cycle": rng.choice([None, 0.25, 1, 8]) for side in ("read", "write")}
    return Pool(
        name,
        kind,
        rng.choice([None, *(rng.randrange(16, most) for _ in range(5))]),
        read_latency_cycles=rng.choice([0, 6]),
        alignment=rng.choice([16, 16, 256]),
        access=(Access("gpu"),) * (name != "first" and rng.random() < 0.1),
        **speeds,
    )


def drawn_buffers(rng, kind):
    """A chain with a few long-lived links, some of which may overlap the one before; or constants."""
    spans = [(n, n + rng.choice([2, 2, 2, 4])) if kind == "workspace" else (0, 1) for n in range(rng.randrange(3, 9))]
    buffers = [
        Buffer(str(n), kind, "", 0, rng.randrange(16, 1000), *span, (), rng.randrange(9000), rng.randrange(3000))
        for n, span in enumerate(spans)
    ]
    chained = [n for n in range(1, len(spans)) if spans[n - 1][1] == n + 1 and kind == "workspace"]
    return buffers, {(n, n - 1): rng.randrange(buffers[n].bytes) for n in chained if rng.random() < 0.5}


@pytest.mark.parametrize("kind", ["workspace", "constant"])
def test_buffers_stall_no_longer_with_a_larger_limit_or_a_further_pool(kind):
    gains = 0
    for seed in range(30):
        rng = random.Random(seed)
        (buffers, leads), pools, before = drawn_buffers(rng, kind), [drawn_pool(rng, "first", kind, 2500)], None
        for turn in range(6):
            _, usages = place(buffers, pools, M4, leads, Budget(0.002, to_fit=True))
            stall = None if any(usage.excess for usage in usages) else sum(usage.stall_seconds for usage in usages)
            assert before is None or (stall is not None and stall <= before * ROUNDING), (seed, pools)
            gains, before, at = gains + bool(before and stall < before), stall, rng.randrange(len(pools))
            if len(pools) < 3 and rng.random() < 0.5:
                pools.insert(rng.randrange(len(pools) + 1), drawn_pool(rng, str(turn), kind, 2500))
            elif pools[at].limit:
                pools[at] = replace(pools[at], limit=pools[at].limit + rng.randrange(600))
    assert gains > 10


def test_a_model_is_no_slower_with_a_larger_limit_or_a_further_pool(tmp_path):
    """Its first map has 6,144 bytes, so the smaller limit needs patches, which cost less than the slow pool does."""
    graph = load_graph(Network((1, 32, 12, 2)).conv(16, (1, 1)).pool("MAX", (2, 2)).dense(2).save(tmp_path))
    slow = Pool("slow", read_bytes_per_cycle=0.25, write_bytes_per_cycle=0.25, read_latency_cycles=6)
    small, large, flash = Pool("ram", limit=5_000), Pool("ram", limit=9_000), Pool("flash", "constant", 8_000)
    with Workers(1) as workers, Records(tmp_path / "records.db") as records:

        def cost(*pools):
            context = Context(workers, records, replace(M4, pools=pools), 1, recalling=True)
            plan = Planner(context, graph).plan()
            assert plan.memory.fits
            return cost_in_pools(context, plan), plan

        least, patched = cost(small, flash)
        assert patched.kernels.whole
        for more in (
            (large, flash),
            (small, slow, flash),
            (slow, small, flash),
            (replace(slow, limit=4_000, alignment=1024), small, flash),
            (small, replace(slow, name="far flash", kind="constant"), flash),
        ):
            assert cost(*more)[0] <= least * ROUNDING, more
        spilt, plan = cost(replace(small, limit=64), slow, flash)
        assert least < spilt <= cost(slow, flash)[0] and plan.memory.delay_seconds > 0
