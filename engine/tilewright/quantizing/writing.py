"""Puts QuantizeLinear and DequantizeLinear into a calibrated network, for one level of each layer."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from tilewright.importers.onnx.structure import reads
from tilewright.quantizing.calibrating import Calibration
from tilewright.quantizing.grids import Grid
from tilewright.quantizing.layers import Layer, Level
from tilewright.quantizing.network import Names, Network, renamed, rewired
from tilewright.quantizing.preparing import MICROSOFT, has_wide_opset, retyped
from tilewright.quantizing.results import Port
from tilewright.quantizing.weights import table_rows
from tilewright.tensor import Array

_WITH_INTEGER_CONSTANTS = ("Add", "Sub", "Mul", "Concat", "Max", "Min", "PRelu")
_MOVES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
"""ONNX Runtime quantises the result of these itself, where the file does not."""


class Written:
    """`network` has float inputs and outputs, so that it can be compared with the float one.

    With `whole`, they are rounded if the target wants them as integers.
    """

    def __init__(self, calibration: Calibration, levels: Mapping[str, Level], *, whole: bool = True) -> None:
        source, self._calibration = calibration.network, calibration
        self._names, self._constants, self._nodes = Names(source), dict(source.constants), list[NodeProto]()
        self._has_ports = whole and calibration.style.integer_ports
        self._stored = calibration.placing.stored(levels, integer_ports=self._has_ports)
        self._copies: dict[tuple[str, int], tuple[str, str]] = {}
        """The integers of a tensor at some width, and their real values."""
        self._biases: dict[str, str] = {}
        self._tables: dict[str, tuple[str, str]] = {}
        self._is_explicit = calibration.style.dtype == "int8" and (
            has_wide_opset(source) or Level.INT16 in levels.values()
        )
        """From opset 21, ONNX Runtime on x86 fails on any int8 QuantizeLinear that it adds, so it must need none."""
        self._byte_grids: dict[str, list[str]] = {}
        """The scale and zero point of each tensor that holds the real values of 8-bit integers."""
        layers = {layer.name: layer for layer in calibration.layers if levels[layer.name] is not Level.FLOAT}
        for node in source.nodes:
            if layer := layers.get(node.name):
                self._add_layer(node, layer, levels[layer.name])
            else:
                self._add_other(node, is_layer=node.name in levels)
        self._ends = {x: self._copy(x, self._stored[x]) for x in source.outputs if x in self._stored}
        self._inner = replace(source, nodes=self._nodes, constants=self._constants)
        self.network = self._ending_in({x: real for x, (_, real) in self._ends.items() if x not in source.inputs})

    @property
    def rounded_tensors(self) -> set[str]:
        """Those that differ from the float network's."""
        return self.network.downstream(x.output[0] for x in self.network.nodes if x.op_type == "DequantizeLinear")

    @property
    def ports(self) -> list[Port]:
        names = [x for x in (*self._inner.inputs, *self._inner.outputs) if self._has_ports and x in self._stored]
        grids = {name: self._calibration.grid(name, self._stored[name]) for name in names}
        return [Port(name, grid.dtype, grid.scale, grid.zero) for name, grid in grids.items()]

    def with_ports(self) -> Network:
        """As the target wants its inputs and outputs."""
        if not self._has_ports:
            return self.network
        inner, types = self._inner, {x.name: helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)) for x in self.ports}
        starts = {copy[0]: x for x in inner.inputs if (copy := self._copies.get((x, self._stored.get(x, 0))))}
        network = self._ending_in({x: whole for x, (whole, _) in self._ends.items() if x not in inner.inputs})
        nodes = [renamed(node, starts) for node in network.nodes if node.output[0] not in starts]
        inputs, outputs = (
            {name: retyped(port, types[name]) if name in types else port for name, port in ports.items()}
            for ports in (inner.inputs, inner.outputs)
        )
        return replace(network, nodes=nodes, inputs=inputs, outputs=outputs)

    def _ending_in(self, ends: Mapping[str, str]) -> Network:
        swaps = {name: self._names(f"{name}_unrounded") for name in ends} | {own: name for name, own in ends.items()}
        return self._inner.renamed(swaps) if swaps else self._inner

    def _add_other(self, node: NodeProto, *, is_layer: bool) -> None:
        sources = {name: self._copy(name, self._stored[name])[1] for name in reads(node) if name in self._stored}
        widths = [self._stored[name] for name in sources]
        sources |= {name: self._biases[name] for name in node.input if name in self._biases}
        if self._calibration.style.everywhere and widths and not is_layer and node.op_type in _WITH_INTEGER_CONSTANTS:
            constants = [x for x in node.input if x in self._constants and np.isfinite(self._constants[x]).all()]
            constants = [x for x in constants if self._constants[x].size > 1 or node.op_type == "Concat"]
            sources |= {name: self._copy(name, max(widths))[1] for name in constants}
        node = renamed(node, sources) if sources else node
        is_bare = node.op_type in _MOVES and node.input[0] in self._byte_grids and node.output[0] not in self._stored
        self._nodes += self._on_same_grid(node) if is_bare and self._is_explicit else [node]

    def _on_same_grid(self, move: NodeProto) -> list[NodeProto]:
        """This changes no value."""
        names, output = self._names, move.output[0]
        moved, whole = names(f"{output}_moved"), names(f"{output}_steps")
        parameters = self._byte_grids[output] = self._byte_grids[move.input[0]]
        return [
            renamed(move, {}, {output: moved}),
            names.node("QuantizeLinear", [moved, *parameters], whole),
            names.node("DequantizeLinear", [whole, *parameters], output),
        ]

    def _add_layer(self, node: NodeProto, layer: Layer, level: Level) -> None:
        if layer.is_table:
            return self._add_table(node, str(layer.weights))
        inputs = [self._copy(name, level.bits)[1] for name in layer.operands]
        if layer.weights and layer.bias:
            own = self._calibration.integers(layer, level)
            inputs.append(self._per_channel(layer.weights, own.weights, own.scales, layer.axis))
            # With a vector for a bias, ONNX Runtime would reshape the operand to make a Gemm.
            bias = own.bias[None] if layer.adder and self._is_explicit else own.bias
            self._biases[layer.bias] = self._per_channel(layer.bias, bias, own.bias_scales, bias.ndim - 1)
        rest = [self._copy(x, self._stored[x])[1] if x in self._stored else x for x in node.input[len(inputs) :]]
        return self._nodes.append(rewired(node, [*inputs, *(self._biases.get(name, name) for name in rest)]))

    def _add_table(self, node: NodeProto, name: str) -> None:
        """The rows are looked up as integers. Where floats are cheap, each has a scale of its own."""
        names, output = self._names, node.output[0]
        if self._calibration.style.everywhere:
            return self._nodes.append(rewired(node, [self._copy(name, 8)[1], node.input[1]]))
        if name not in self._tables:
            whole, scales = table_rows(self._constants[name])
            self._tables[name] = self._constant(f"{name}_quantized", whole), self._constant(f"{name}_scales", scales)
        rows, factors, real = names(f"{output}_quantized"), names(f"{output}_scales"), names(f"{output}_steps")
        return self._nodes.extend(
            [
                rewired(node, [self._tables[name][0], node.input[1]], [rows]),
                names.node("Gather", [self._tables[name][1], node.input[1]], factors),
                names.node("DequantizeLinear", [rows, *self._parameters(output, Grid(1.0, 0, "int8"))], real),
                names.node("Mul", [real, factors], output),
            ]
        )

    def _copy(self, name: str, bits: int) -> tuple[str, str]:
        if (name, bits) not in self._copies:
            grid, names, domain = self._calibration.grid(name, bits), self._names, MICROSOFT if bits == 16 else None
            parameters, whole, real = self._parameters(name, grid), names(f"{name}_quantized"), names(f"{name}_real")
            if name in self._constants:
                self._constants[whole] = np.asarray(grid.stored(self._constants[name])).astype(grid.dtype)
            else:
                source = self._copy(name, self._stored[name])[1] if self._stored.get(name, bits) != bits else name
                self._nodes.append(names.node("QuantizeLinear", [source, *parameters], whole, domain=domain))
            self._nodes.append(names.node("DequantizeLinear", [whole, *parameters], real, domain=domain))
            self._copies[name, bits] = whole, real
            if bits == 8:
                self._byte_grids[real] = parameters
        return self._copies[name, bits]

    def _per_channel(self, name: str, whole: Array, scales: Array, axis: int) -> str:
        parts = {"quantized": whole, "scale": scales, "zero_point": np.zeros(len(scales), whole.dtype)}
        inputs = [self._constant(f"{name}_{part}", array) for part, array in parts.items()]
        self._nodes.append(self._names.node("DequantizeLinear", inputs, real := self._names(f"{name}_real"), axis=axis))
        return real

    def _parameters(self, name: str, grid: Grid) -> list[str]:
        scale, zero = np.array(grid.scale, np.float32), np.array(grid.zero, grid.dtype)
        return [self._constant(f"{name}_scale", scale), self._constant(f"{name}_zero_point", zero)]

    def _constant(self, wish: str, array: Array) -> str:
        self._constants[name := self._names(wish)] = array
        return name
