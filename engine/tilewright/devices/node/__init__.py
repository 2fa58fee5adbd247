"""Node on this computer, as the device that runs WebAssembly."""

import shutil
from dataclasses import dataclass, field

from tilewright.devices.cpu import cpu_identity
from tilewright.devices.device import Bench, Device
from tilewright.devices.node.bench import NodeBench
from tilewright.devices.node.process import node_program
from tilewright.errors import UserError
from tilewright.targets import Target


@dataclass(frozen=True)
class Node(Device):
    name: str = "node"
    identity: str = field(default_factory=lambda: f"Node on {cpu_identity()}")
    description: str = "Node on this computer, for WebAssembly"
    runs_programs: bool = True

    def open(self, target: Target, threads: int) -> Bench:
        return NodeBench(target)


def connect(argument: str, target: Target) -> Node:
    if argument:
        raise UserError(f"the device 'node' takes no argument, but was given '{argument}'; write --device node")
    if target.system != "web":
        raise UserError(f"the device 'node' cannot run target '{target.name}'; give --target wasm32")
    node_program()
    return Node()


def discover() -> list[Node]:
    return [Node()] if shutil.which("node") else []
