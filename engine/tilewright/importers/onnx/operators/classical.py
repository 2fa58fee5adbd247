"""The `ai.onnx.ml` operators that scikit-learn's converter puts around a network: its features, and its labels."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import arg_extreme, concatenate, matmul, pad, reduce, reshape, softmax, total
from tilewright.graph.operators.elementwise import cast, elementwise, sigmoid
from tilewright.graph.operators.gather import gather
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.importers.onnx.operators.gather import gathered
from tilewright.importers.onnx.operators.windows import norm
from tilewright.importers.refusals import STRINGS
from tilewright.tensor import INDEX, Array, DType, Expr, Reduce, Tensor, require_same, te

ML = "ai.onnx.ml"


def _per_feature(call: Call, numbers: Sequence[float], dtype: DType) -> Tensor:
    """One number for all features, or one for each."""
    if len(numbers) != 1 and not require_same([len(numbers)], call[0].shape[-1:]):
        raise UserError(f"its {len(numbers)} numbers do not fit features of shape {list(call[0].shape)}")
    return call.table(np.array(numbers if len(numbers) > 1 else numbers[0], dtype.numpy))


def _rows(x: Tensor) -> Tensor:
    """A batch of float32 rows. A vector is one row."""
    x = cast(x, DType.FLOAT32)
    return reshape(x, (x.shape[0], math.prod(x.shape[1:])) if x.rank > 1 else (1, x.count))


@operator("Scaler", domain=ML)
def _scaler(call: Call) -> Tensor:
    wide = DType.FLOAT64 if call[0].dtype is DType.FLOAT64 else DType.FLOAT32
    offset = _per_feature(call, call.reals("offset", [0]), wide)
    scale = _per_feature(call, call.reals("scale", [1]), wide)
    return elementwise(lambda x, a, b: (x.astype(wide) - a) * b, call[0], offset, scale, dtype=DType.FLOAT32)


@operator("Normalizer", domain=ML)
def _normalizer(call: Call) -> Tensor:
    x, order = cast(call[0], DType.FLOAT32), call.choice("norm", ("MAX", "L1", "L2"))
    sizes = reduce(x, [-1], te.max, name="max") if order == "MAX" else norm(x, int(order[1]), lambda v: total(v, [-1]))
    return elementwise(lambda value, size: te.select(size.equal(0), value, value / size), x, sizes, name="unit")


@operator("Binarizer", domain=ML)
def _binarizer(call: Call) -> Tensor:
    x, threshold = call[0], call.real("threshold")
    return elementwise(lambda v: (v if v.dtype.is_float else v.astype("float32")) > threshold, x, dtype=x.dtype)


def _same(a: Expr, b: Expr) -> Expr:
    return a.equal(b) | (a.not_equal(a) & b.not_equal(b)) if a.dtype.is_float else a.equal(b)


@operator("Imputer", domain=ML)
def _imputer(call: Call) -> Tensor:
    x, real = call[0], call[0].dtype.is_float
    missing = te.const(call.real("replaced_value_float") if real else call.integer("replaced_value_int64"), x.dtype)
    numbers = call.reals("imputed_value_floats") if real else call.integers("imputed_value_int64s")
    fills = _per_feature(call, numbers, x.dtype)
    return elementwise(lambda value, fill: te.select(_same(value, missing), fill, value), x, fills, name="impute")


@operator("FeatureVectorizer", domain=ML)
def _feature_vectorizer(call: Call) -> Tensor:
    """Each input is cut, or padded with zeros, to its stated width."""
    parts = [_rows(x) for x in call.tensors]
    widths = call.integers("inputdimensions", [part.shape[1] for part in parts])
    return concatenate([pad(x, [0, 0], [0, width - x.shape[1]]) for x, width in zip(parts, widths, strict=True)], 1)


def _places(x: Tensor, keys: Tensor) -> Tensor:
    """Where among the keys each element last occurs, counted from 1. It is 0 for an element that is none of them."""

    def value(*i: Expr) -> Reduce:
        r = te.axis(keys.size)
        return te.max(te.select(_same(x[i], keys[r]), r + 1, 0), r)

    return te.compute(x.shape, value, "place")


@operator("OneHotEncoder", domain=ML)
def _one_hot_encoder(call: Call) -> Tensor:
    if "cats_int64s" not in call.attributes:
        raise UnsupportedModel(STRINGS)
    categories = call.table(np.array(call.integers("cats_int64s"), np.int64))
    places = _places(cast(call[0], DType.INT64), categories)

    def value(*i: Expr) -> Expr:
        place = places[i[:-1]] - 1
        return (place if call.flag("zeros") else te.checked(place, categories.size)).equal(i[-1]).astype(DType.FLOAT32)

    return te.compute((*places.shape, categories.size), value, "one_hot")


def _listed(call: Call, role: str) -> Array:
    if f"{role}_tensor" in call.attributes:
        return call.translation.file.array(call.attributes[f"{role}_tensor"].t).ravel()
    if f"{role}_floats" in call.attributes:
        return np.array(call.reals(f"{role}_floats"), np.float32)
    if f"{role}_int64s" in call.attributes:
        return np.array(call.integers(f"{role}_int64s"), np.int64)
    raise UnsupportedModel(STRINGS)


@operator("LabelEncoder", domain=ML)
def _label_encoder(call: Call) -> Tensor:
    keys, values = _listed(call, "keys"), _listed(call, "values")
    if len(keys) != len(values) or not len(keys):
        raise UserError(f"it has {len(keys)} keys and {len(values)} values")
    default = call.real("default_float") if values.dtype.kind == "f" else call.integer("default_int64")
    first = _listed(call, "default")[:1] if "default_tensor" in call.attributes else np.array([default])
    table = call.table(np.concatenate([first.astype(values.dtype), values]))
    return gather(table, _places(call[0], call.table(keys)), 0)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    return softmax(elementwise(lambda x: te.select(abs(x) > 1e-7, x, -math.inf), scores), [-1])


_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": lambda scores: elementwise(sigmoid, scores, name="sigmoid"),
    "SOFTMAX": lambda scores: softmax(scores, [-1]),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
}


def _scores(call: Call, count: int) -> Tensor:
    x = _rows(call[0])
    weights = call.table(np.array(call.reals("coefficients"), np.float32).reshape(count, -1))
    intercepts = call.table(np.array(call.reals("intercepts", ()) or [0] * count, np.float32).reshape(count))
    return call.emit(elementwise(Expr.__add__, matmul(x, weights, transpose_b=True), intercepts, name="bias"), "scores")


def _transformed(call: Call, scores: Tensor) -> Tensor:
    """ONNX Runtime leaves a single score as it is, and the specification does not, so that is refused."""
    name = call.text("post_transform")
    if name not in _TRANSFORMS or (name != "NONE" and scores.shape[1] == 1):
        raise UnsupportedModel(f"its post_transform {name} is not supported for {scores.shape[1]} scores")
    return _TRANSFORMS[name](scores)


@operator("LinearClassifier", domain=ML)
def _linear_classifier(call: Call) -> list[Tensor]:
    texts = call.texts("classlabels_strings")
    classes = call.integers("classlabels_ints", ()) or list(range(len(texts)))
    scores = _scores(call, len(call.reals("coefficients")) // _rows(call[0]).shape[1])
    if scores.shape[1] > 1:
        best, result = arg_extreme(scores, 1, INDEX, keep=False), _transformed(call, scores)
    else:
        best, result = elementwise(lambda x: x > 0, reshape(scores, [-1]), dtype=INDEX), _transformed(call, scores)
        if len(classes) == 2:
            result = concatenate([elementwise(lambda x: 1 - x, result), result], 1)
        else:
            classes = [0, 1]
    labels = gather(call.table(np.array(classes, np.int64)), best, 0)
    if texts:
        call.translation.narrow[labels] = TensorProto.STRING
    return [labels, result]


define(
    ML,
    ArrayFeatureExtractor=lambda call: reshape(gathered(call, -1), (*(call[0].shape[:-1] or [1]), call[1].count)),
    LinearRegressor=lambda call: _transformed(call, _scores(call, call.integer("targets"))),
    # A library has no maps, so the scores stay a tensor, with a column for each class.
    ZipMap=lambda call: call[0],
)
