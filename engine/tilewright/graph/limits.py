"""How large a model may be. Each limit lies above what real models need, and is checked before the work is done."""

MAX_NODES = 200_000
"""Nodes, counted after functions are expanded and loops unrolled."""
MAX_NESTING = 64
"""Subgraphs and function calls inside one another."""
MAX_ITERATIONS = 4096
"""Iterations of one unrolled loop."""
MAX_RANK = 16
MAX_ELEMENTS = 2**31 - 1
"""Elements of one tensor: indices have 32 bits."""
MAX_FOLDED_BYTES = 2**30
"""All folded constants together, beyond `FOLDED_GROWTH` times the stored ones."""
FOLDED_GROWTH = 16
MAX_FOLDED_POINTS = 2**34
"""The innermost statements that folding one node may take."""
