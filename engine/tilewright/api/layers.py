"""Where a model's time goes, by kind of layer. A fused kernel counts as the layer that does most of its work."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from tilewright.api.figures import KernelFigures
from tilewright.memory.copies import only_moves
from tilewright.tensor import Expr, Workload
from tilewright.tensor.contraction import Contraction

COPIES = "Copies"
_NAMED = {
    "Recurrent": ("lstm", "gru", "rnn", "svdf"),
    "Attention": ("attention",),
}
_NAMED_WITHOUT_A_PRODUCT = {
    "Pooling": ("pool",),
    "Softmax": ("softmax",),
    "Normalisation": ("layernorm", "instancenorm", "groupnorm", "rmsnorm", "lpnorm", "l2_norm", "lrn"),
    "Resizing": ("resize", "upsample", "gridsample", "roialign"),
    "Look-ups": ("gather", "embedding"),
}


@dataclass(frozen=True)
class Layer:
    kind: str
    time: float
    share: float
    calls: int


def by_kind(calls: Iterable[tuple[KernelFigures | None, float]]) -> tuple[Layer, ...]:
    """Slowest first, from each call's kernel and time. A plain copy has no kernel."""
    times: dict[str, float] = {}
    counts = Counter[str]()
    for kernel, time in calls:
        kind = kind_of(kernel)
        times[kind] = times.get(kind, 0.0) + time
        counts[kind] += 1
    total = sum(times.values()) or 1
    return tuple(Layer(k, times[k], times[k] / total, counts[k]) for k in sorted(times, key=lambda k: -times[k]))


def kind_of(kernel: KernelFigures | None) -> str:
    return _kind(kernel.workload, kernel.label.lower()) if kernel else COPIES


@lru_cache(maxsize=4096)
def _kind(workload: Workload, operators: str) -> str:
    stages = workload.dag.stages
    products = [found for found in map(Contraction.of, stages) if found and found.multiplies]
    if not any(word in operators for word in ("conv", "matmul", "gemm", "fully_connected", "einsum", "dot")):
        products = [product for product in products if product.columns]  # A variance is a sum of products too.
    for kind, words in (_NAMED | ({} if products else _NAMED_WITHOUT_A_PRODUCT)).items():
        if any(word in operators for word in words):
            return kind
    if products and "conv" in operators:
        kinds = {_convolution(product) for product in products}
        return kinds.pop() if len(kinds) == 1 else "Fused convolution blocks"
    if products:
        is_attention = "softmax" in operators and not any(product.has_constant_weights for product in products)
        return "Attention" if is_attention else "Matrix products"
    if not all(isinstance(stage.body, Expr) for stage in stages):
        return "Reductions"
    return COPIES if all(only_moves(stage.body) for stage in stages) else "Element-wise"


def _convolution(product: Contraction) -> str:
    if product.batch and not product.columns:
        return "Depthwise convolutions"
    return "Convolutions"
