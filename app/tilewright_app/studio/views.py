"""A model's views by their titles: what each is for, the keys that go to it, and where it first lies."""

from typing import NamedTuple


class View(NamedTuple):
    keys: str
    purpose: str


VIEWS = {
    "Overview": View("Ctrl+J", "Is it faster, is it right, does it fit, and what next?"),
    "Model graph": View("Ctrl+1", "The nodes, and the kernels that they fused into"),
    "Inspector": View("Ctrl+I", "A node's attributes, tensors and weights"),
    "Kernels": View("Ctrl+2", "Each kernel's share of the time"),
    "Profile": View("Ctrl+M", "Every kernel timed inside the model, with advice"),
    "Search": View("Ctrl+8", "The tuning as it goes"),
    "Loop nest": View("Ctrl+3", "The selected kernel's loops, to read and to change"),
    "Compute DAG": View("Ctrl+4", "What the selected kernel computes"),
    "Code": View("Ctrl+5", "The selected kernel's generated code"),
    "Roofline": View("Ctrl+9", "How near each kernel is to the device's limits"),
    "Memory": View("Ctrl+6", "Where each buffer lies, and when"),
    "Trade-off": View("Ctrl+7", "Plans that need less RAM and more time"),
    "Check": View("Ctrl+K", "The results beside another runtime's, node by node"),
    "Quantise": View("Ctrl+U", "From float to int8 within an error budget, or to 4-bit weights"),
    "Records": View("Ctrl+0", "Every stored trial"),
    "History": View("Ctrl+H", "Earlier runs and exports, and the way back to one"),
    "Library": View("Ctrl+L", "The export's files, the lines that call it, and its self-test"),
}
"""In the order of the View menu."""

COMPACT = (
    ("Model graph",),
    (
        *("Overview", "Profile", "Search", "Loop nest", "Compute DAG", "Code", "Roofline", "Memory", "Trade-off"),
        *("Quantise", "History", "Library"),
    ),
    ("Kernels", "Inspector", "Check", "Records"),
)
SPACIOUS = (
    ("Model graph",),
    ("Overview", "Profile", "Search", "Roofline", "Quantise", "History", "Library"),
    ("Kernels", "Check", "Records"),
    ("Loop nest", "Compute DAG", "Memory", "Trade-off"),
    ("Inspector", "Code"),
)
"""Groups of tabs, of which the first is in front."""
