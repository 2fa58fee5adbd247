"""Findings from given times, so that none depends on the machine's speed."""

from dataclasses import replace

import onnx
import pytest

from tilewright.api.advice import advise
from tilewright.api.figures import figures_of
from tilewright.api.model import open_models
from tilewright.api.options import Machine, Source
from tilewright.api.session import Session
from tilewright.devices.device import Peaks
from tilewright.records.entries import OK, Trial
from tilewright.schedule import Schedule
from tilewright.targets import load_target
from tilewright_resources.examples.network import Network

PEAK, BANDWIDTH = 1e11, 1e10
SQUARE, ROW = 2 * 128**3 / PEAK, 4 * 512 * 512 / BANDWIDTH
"""The least that a product of two matrices takes, and a row's product with a large one."""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with Session(tmp_path_factory.mktemp("advice") / "records.db") as session:
        yield session


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    net = Network("three")
    net.dense(net.input("square", (128, 128)), 128, 128)
    net.dense(net.input("row", (1, 512)), 512, 512)
    net.node("Transpose", net.input("wide", (64, 256)))
    model = net.finish("y", (256, 64))
    ends = [node.output[0] for node in model.graph.node if node.op_type == "Add"]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, ends))
    onnx.save(model, path := tmp_path_factory.mktemp("models") / "three.onnx")
    return path


def opened(session, path, cores=1, **changes):
    target = replace(load_target("x86-64-v3"), cores=cores, **changes)
    return open_models(session, [Source(path)], Machine(target, threads=1))[0]


def findings(model, square, row, copy):
    plan, by_shape = model.plan(), {(128, 128): square, (1, 512): row, (256, 64): copy}
    times = {workload: by_shape[workload.dag.outputs[0].shape] for workload in plan.picks}
    figures = figures_of(model.context, plan, Peaks(PEAK, (BANDWIDTH,)), times)
    return advise(model, plan, figures, [(kernel, kernel.seconds) for kernel in figures.workloads.values()])


def test_findings_are_ranked_by_the_time_at_stake(session, path):
    found = findings(opened(session, path), 10 * SQUARE, 1.02 * ROW, 20e-6)
    assert [(finding.kind, finding.action) for finding in found] == [
        ("untuned", "tune"),
        ("below_roofline", "tune_kernel"),
        ("memory_bound", None),
        ("copy", "loops"),
        ("at_roofline", None),
    ]
    _, slow, memory, copy, _ = found
    assert "10% of the peak arithmetic" in slow.title and "128×128" in slow.title and "weights" in memory.text
    stakes = [10 * SQUARE - SQUARE / 0.9, 0.75 * ROW, 20e-6]
    assert [finding.at_stake for finding in (slow, memory, copy)] == pytest.approx(stakes, rel=0.02)


def test_spare_cores_are_offered_and_a_trifle_is_not_mentioned(session, path):
    threads, *others = findings(opened(session, path, cores=8), SQUARE, ROW, 1e-7)
    assert (threads.action, threads.value) == ("threads", 8)
    assert threads.at_stake == pytest.approx((SQUARE + ROW) * 7 / 8)
    assert [finding.kind for finding in others] == ["memory_bound", "at_roofline"]


def test_a_slower_pin_and_a_kernel_that_its_neighbours_slow_are_found(session, path):
    model = opened(session, path, cpu="haswell")
    square, row = (next(w for w in model.plan().picks if w.dag.outputs[0].shape[0] == n) for n in (128, 1))
    for workload, schedule, seconds in (
        (square, model.plan().picks[square].schedule, SQUARE),
        (square, Schedule(), 4 * SQUARE),
        (row, model.plan().picks[row].schedule, ROW),
    ):
        session.records.add(Trial(workload, model.key, schedule.to_json(), OK, seconds))
    model.pin(square, Schedule())
    found = {finding.kind: finding for finding in findings(model, 4 * SQUARE, 5 * ROW, 1e-7)}
    assert (found["pin"].action, found["pin"].workload) == ("unpin", square.hash)
    assert found["pin"].at_stake == pytest.approx(3 * SQUARE)
    assert found["crowded"].workload == row.hash and "5.0× as long" in found["crowded"].title
