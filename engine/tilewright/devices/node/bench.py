"""Runs and times kernels in Node. They share one memory, so rivals have the same tensors:

stack | the rest of the model | arguments | a kernel's tensors and scratch, or a program's | weights, weights, ...
"""

import itertools
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.codegen.kernel import BuiltKernel
from tilewright.codegen.link import Toolset, object_files
from tilewright.devices import device
from tilewright.devices.cpu_bench import Rig, weights_of
from tilewright.devices.native import Placed, aligned
from tilewright.devices.node.process import NodeProcess, Thrown
from tilewright.targets import Target
from tilewright.temporary import temporary_folder
from tilewright.tensor import Array

_REST, _ARGUMENTS, _TENSORS = 2 << 20, 6 << 20, 7 << 20
_KEPT_WEIGHT_BYTES = 128 << 20
_ADDRESSES = 1 << 32
_SHORTEST = 1e-9


class NodeBench(device.Bench):
    def __init__(self, target: Target) -> None:
        self.target = target
        self._numbers = itertools.count()
        self.recover()

    def recover(self) -> None:
        self.node = NodeProcess()
        self.resident: tuple[object, ...] = ()
        """What the memory is set up for."""
        self._codes = WeakKeyDictionary[BuiltKernel, int]()
        self._weights = WeakKeyDictionary[Placed, int]()
        self.room = self.end = _TENSORS
        """Where the tensors end, and where the weights do."""
        self.node.ask("write", [np.ones(_ARGUMENTS - _REST, np.uint8)], at=_REST)

    def load(self, kernel: BuiltKernel, weights: Placed, tensors: device.Tensors) -> device.Loaded:
        self.code_of(kernel)
        return _LoadedKernel(self, kernel, weights, tensors)

    def load_program(self, program: device.Program) -> device.LoadedProgram:
        return _LoadedProgram(self.target, program)

    def code_of(self, kernel: BuiltKernel) -> int:
        """The number by which Node knows it."""
        if kernel not in self._codes:
            number, module = next(self._numbers), _linked(kernel.objects, self.target)
            self.node.ask("instantiate", [module], code=number, kept=list(self._codes.values()))
            self._codes[kernel] = number
        return self._codes[kernel]

    def place(self, weights: Placed, tensor_bytes: int) -> list[int]:
        """Makes room for the tensors, and gives the address of each of the weights' blobs."""
        is_full = weights not in self._weights and self.end - self.room > _KEPT_WEIGHT_BYTES + 2 * weights.block.nbytes
        if is_full or _TENSORS + tensor_bytes > self.room:
            self.room = self.end = _TENSORS + aligned(tensor_bytes + tensor_bytes // 4)
            self._weights.clear()
        if weights not in self._weights:
            self._weights[weights], self.end = self.end, _write_weights(self.node, weights, self.end)
        return _addresses(weights, self._weights[weights])


class _LoadedKernel:
    def __init__(self, bench: NodeBench, kernel: BuiltKernel, weights: Placed, tensors: device.Tensors) -> None:
        self._bench, self._kernel, self._weights, self._tensors = bench, kernel, weights, tensors

    def run(self) -> device.Ran:
        self._bench.resident = ()
        rig = self._rig()
        try:
            status, seconds = self._call(rig, [])
        except Thrown as thrown:
            if thrown.name != "RuntimeError":
                raise
            return device.Ran((), 0.0, f"it trapped: {thrown}")
        rig.block[:] = self._bench.node.ask("read", at=_TENSORS, bytes=rig.block.nbytes)[1]
        return rig.ran(status, seconds)

    def time(self, footprint: int) -> float:
        """As in its model: the other layers have passed through the nearer caches, and the inputs are fresh."""
        rig, near = self._rig(), self._bench.target.caches[:2]
        others = min(max(0, footprint - self._tensors.bytes), 2 * near[-1].bytes if near else 0, _ARGUMENTS - _REST)
        starts = [_TENSORS + part.ctypes.data - rig.block.ctypes.data for part in rig.inputs]
        inputs = [(start, start + part.nbytes) for start, part in zip(starts, rig.inputs, strict=True)]
        return self._call(rig, [(_REST, _REST + others), *inputs])[1]

    def _rig(self) -> Rig:
        """It has a copy in Node. Rivals differ only in their scratch, which comes last."""
        bench, rig = self._bench, Rig(self._tensors, self._kernel, 1)
        bench.place(self._weights, rig.block.nbytes)
        if bench.resident != (self._tensors, bench.room):
            rig.reset()
            bench.node.ask("write", [rig.block], at=_TENSORS)
            bench.resident = (self._tensors, bench.room)
        return rig

    def _call(self, rig: Rig, touched: Sequence[tuple[int, int]]) -> tuple[int, float]:
        bench, moved = self._bench, _TENSORS - rig.block.ctypes.data
        blobs = [address - moved for address in bench.place(self._weights, rig.block.nbytes)]
        bench.node.ask("write", [np.array([x + moved for x in rig.arguments(blobs)], np.uint32)], at=_ARGUMENTS)
        call = {"code": bench.code_of(self._kernel), "symbol": self._kernel.symbol, "args": _ARGUMENTS}
        (status, (seconds,)), _ = bench.node.ask("call", calls=[call], touched=touched, end=bench.end)
        return status, max(seconds, _SHORTEST)


class _LoadedProgram:
    """It has a Node of its own."""

    def __init__(self, target: Target, program: device.Program) -> None:
        self._node, self._contents = NodeProcess(), program.contents
        kernels = [kernel for call in program.calls for kernel in call.options]
        scratch = _TENSORS + aligned(program.bytes)
        self._end = scratch + aligned(max((kernel.function.scratch_for(1) for kernel in kernels), default=0))
        self._node.ask("write", at=self._end)
        objects = {symbol: code for kernel in kernels for symbol, code in kernel.objects.items()}
        self._node.ask("instantiate", [_linked(objects, target)], code=0, kept=[])
        self._options: list[list[dict[str, object]]] = []
        arguments: list[int] = []
        for call in program.calls:
            starts, guard = dict[Placed, int](), None if call.guard is None else _TENSORS + call.guard
            inputs, outputs = ([_TENSORS + offset for offset in part] for part in (call.inputs, call.outputs))
            self._options.append([])
            for kernel, weights in zip(call.options, weights_of(call), strict=True):
                if weights not in starts:
                    starts[weights], self._end = self._end, _write_weights(self._node, weights, self._end)
                place = _REST + 4 * len(arguments)
                self._options[-1].append({"code": 0, "symbol": kernel.symbol, "args": place, "guard": guard})
                arguments += [*inputs, *_addresses(weights, starts[weights]), *outputs, scratch]
        self._node.ask("write", [np.array(arguments, np.uint32)], at=_REST)

    def time(self, picks: Sequence[int]) -> list[float]:
        for offset, array in self._contents:
            self._node.ask("write", [array], at=_TENSORS + offset)
        calls = [options[pick] for options, pick in zip(self._options, picks, strict=True)]
        (_, seconds), _ = self._node.ask("call", calls=calls, touched=[], end=self._end)
        return [max(each, _SHORTEST) for each in seconds]


def _linked(objects: Mapping[str, bytes], target: Target) -> Array:
    """A module that takes its memory from outside. A kernel's own data is only zeros, so all can have one place."""
    with temporary_folder() as folder:
        Toolset(target).module(object_files(objects, folder), folder / "kernels.wasm", ["--import-memory"])
        return np.fromfile(folder / "kernels.wasm", np.uint8)


def _write_weights(node: NodeProcess, weights: Placed, address: int) -> int:
    """Returns where the next may start."""
    if (end := address + aligned(weights.block.nbytes)) >= _ADDRESSES:
        raise device.TooLarge(f"with its tensors and weights it needs {end:,} bytes, and WebAssembly has 4 GiB")
    node.ask("write", [weights.block], at=address)
    return end


def _addresses(weights: Placed, start: int) -> list[int]:
    return [start + blob.ctypes.data - weights.block.ctypes.data for blob in weights.blobs]
