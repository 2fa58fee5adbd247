"""Tiny decoders in the forms that exporters write, and ONNX Runtime's logits for a whole sequence in one call."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, HEADS, GROUPS, DEPTH, POSITIONS = 37, 4, 2, 16, 64
HIDDEN = HEADS * DEPTH


class _Writer:
    def __init__(self, dtype=np.float32, prefix="t"):
        self.nodes, self.stored, self.dtype, self.prefix = [], [], dtype, prefix

    def __call__(self, op_type, *inputs, outputs=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = outputs or [f"{self.prefix}{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs[0]

    def constant(self, data):
        data = np.asarray(data)
        data = data.astype(self.dtype) if data.dtype.kind == "f" else data
        self.stored.append(numpy_helper.from_array(data, f"{self.prefix}c{len(self.stored)}"))
        return self.stored[-1].name

    def info(self, name, shape, dtype=None):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )

    def project(self, x, columns, seed):
        return self("MatMul", x, np.random.default_rng(seed).normal(0, HIDDEN**-0.5, (HIDDEN, columns)))

    def heads(self, x, count, seed):
        return self(
            "Transpose", self("Reshape", self.project(x, count * DEPTH, seed), [0, 0, count, DEPTH]), perm=[0, 2, 1, 3]
        )

    def embedded(self, ids, rows=VOCABULARY):
        return self("Gather", np.random.default_rng(rows).normal(size=(rows, HIDDEN)), ids)

    def size(self, x, axis):
        return self("Gather", self("Shape", x), axis)

    def attend(self, x, keys, values, mask, seed):
        """As PyTorch writes grouped heads and `scaled_dot_product_attention`."""

        def repeated(cache):
            wide = self("Expand", self("Unsqueeze", cache, [2]), [1, 1, HEADS // GROUPS, 1, 1])
            return self("Reshape", wide, [0, HEADS, -1, DEPTH])

        turned = self("Mul", self("Transpose", repeated(keys), perm=[0, 1, 3, 2]), 0.5)
        scores = self("MatMul", self("Mul", self.heads(x, HEADS, seed), 0.5), turned)
        sums = self("MatMul", self("Softmax", self("Add", scores, mask) if mask else scores, axis=-1), repeated(values))
        return self("Add", x, self("Reshape", self("Transpose", sums, perm=[0, 2, 1, 3]), [0, 0, HIDDEN]))

    def causal(self, positions, total):
        seen = self("LessOrEqual", self("Range", 0, total, 1), self("Unsqueeze", positions, [-1]))
        return self("Where", seen, 0.0, -1e4)

    def logits(self, x, name="logits"):
        normal = self("LayerNormalization", x, np.ones(HIDDEN))
        return self("Identity", self.project(normal, VOCABULARY, 99), outputs=[name])

    def save(self, path, inputs, outputs, opset=18):
        results = [self.info(name, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "decoder", inputs, results, self.stored)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
        return path


def _ids(w, *names):
    return [w.info(name, ["batch", "total" if "mask" in name else "tokens"], np.int64) for name in names]


def with_grouped_queries(path, layers=1, dtype=np.float32, sinks=False, **attributes):
    """As ONNX Runtime's model builder writes one, with a head's size left open."""
    w, inputs, outputs = _Writer(dtype), [], ["logits"]
    lasts = w("Cast", w("Sub", w("ReduceSum", "attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    total, x = w("Cast", w.size("attention_mask", 1), to=TensorProto.INT32), w.embedded("input_ids")
    angles = np.outer(np.arange(POSITIONS), 100.0 ** -np.linspace(0, 1, DEPTH // 2))
    for n in range(layers):
        pasts, presents = ([f"{stem}.{n}.{kind}" for kind in ("key", "value")] for stem in ("past", "present"))
        mixed = w(
            *("GroupQueryAttention", w.project(x, (HEADS + 2 * GROUPS) * DEPTH, n), "", "", *pasts, lasts, total),
            *(np.cos(angles), np.sin(angles), *(["", "", np.linspace(-1, 2, HEADS)] if sinks else [])),
            outputs=[f"mixed{n}", *presents],
            **{"domain": "com.microsoft", "num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, **attributes},
        )
        x = w("Add", x, mixed)
        inputs += [w.info(name, ["batch", GROUPS, "past", "depth"]) for name in pasts]
        outputs += presents
    w.logits(x)
    return w.save(path, [*_ids(w, "input_ids", "attention_mask"), *inputs], outputs)


def with_concat(path, layers=1):
    """As PyTorch's exporter writes one, with names that say nothing of the caches."""
    w, inputs, outputs = _Writer(), [], ["scores"]
    x = w("Add", w.embedded("input_ids"), w.embedded("position_ids", POSITIONS))
    padding = w("Mul", w("Cast", w("Sub", 1, w("Unsqueeze", "attention_mask", [1, 2])), to=TensorProto.FLOAT), -1e4)
    mask = w("Add", w.causal(w("Unsqueeze", "position_ids", [1]), w.size("attention_mask", 1)), padding)
    for n in range(layers):
        joined = [
            w("Concat", f"in{k}", w.heads(x, GROUPS, k), axis=-2, outputs=[f"out{k}"]) for k in (2 * n, 2 * n + 1)
        ]
        x = w.attend(x, *joined, mask, 50 + n)
        inputs += [w.info(f"in{k}", ["batch", GROUPS, "past", DEPTH]) for k in (2 * n, 2 * n + 1)]
        outputs += joined[::-1]
    w.logits(x, "scores")
    return w.save(path, [*_ids(w, "input_ids", "attention_mask", "position_ids"), *inputs], outputs)


def with_stored_mask(path):
    """As GPT-2 is traced: it cuts its causal mask out of a table, as `table[past:total, :total]`."""
    w = _Writer()
    x = w.embedded("input_ids")
    joined = [w("Concat", f"in{k}", w.heads(x, GROUPS, k), axis=2, outputs=[f"out{k}"]) for k in (0, 1)]
    total = w.size(joined[0], [2])
    starts = w("Concat", w("Sub", total, w.size(x, [1])), [0], axis=0)
    table = np.triu(np.full((POSITIONS, POSITIONS), -1e4), 1)
    mask = w("Slice", table, starts, w("Concat", total, total, axis=0), [0, 1])
    w.logits(w.attend(x, *joined, mask, 50))
    pasts = [w.info(f"in{k}", ["batch", GROUPS, "past", DEPTH]) for k in (0, 1)]
    return w.save(path, [*_ids(w, "input_ids"), *pasts], ["logits", *joined])


def with_attention(path, op_type):
    """One node appends and attends: ONNX Runtime's MultiHeadAttention, or the standard's Attention."""
    w, width = _Writer(), GROUPS * DEPTH
    x, outputs = w.embedded("input_ids"), ["mixed", "keys", "values"]
    parts = [w.project(x, width, seed) for seed in range(3)]
    if op_type == "Attention":
        w(op_type, *parts, "", "k", "v", outputs=outputs, q_num_heads=GROUPS, kv_num_heads=GROUPS, is_causal=1)
    else:
        w(op_type, *parts, *[""] * 3, "k", "v", outputs=outputs, domain="com.microsoft", num_heads=2, unidirectional=1)
    w.logits(w("Concat", "mixed", "mixed", axis=2))
    pasts = [w.info(name, ["batch", GROUPS, "past", DEPTH]) for name in "kv"]
    return w.save(path, [*_ids(w, "input_ids"), *pasts], ["logits", *outputs[1:]], 23)


def merged_with_encoder(path):
    """As Optimum merges the two decoders of a model that has an encoder. As in its older exports, the one with a past
    has no causal mask.
    """
    kinds = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]

    def branch(has_past):
        w = _Writer(prefix="a" if has_past else "b")
        past = w.size(f"past_key_values.{kinds[0]}", 2) if has_past else w("Identity", 0)
        total = w("Add", past, w.size("input_ids", 1))
        x = w("Add", w.embedded("input_ids"), w.embedded(positions := w("Range", past, total, 1), POSITIONS))
        own = [w.heads(x, GROUPS, k) for k in (0, 1)]
        if has_past:
            own = [w("Concat", f"past_key_values.{kind}", new, axis=2) for kind, new in zip(kinds, own, strict=False)]
            other = [f"past_key_values.{kind}" for kind in kinds[2:]]
            given = [w("Identity", np.zeros((0, GROUPS, 1, DEPTH))) for _ in other]
        else:
            other = given = [w.heads("encoder_hidden_states", GROUPS, k) for k in (2, 3)]
        x = w.attend(w.attend(x, *own, None if has_past else w.causal(positions, total), 4), *other, None, 5)
        names = [w.logits(x, f"{w.prefix}_logits"), *own, *given]
        return helper.make_graph(w.nodes, w.prefix, [], [w.info(name, None) for name in names], w.stored)

    w, outputs = _Writer(), ["logits", *(f"present.{kind}" for kind in kinds)]
    w("If", "use_cache_branch", outputs=outputs, then_branch=branch(True), else_branch=branch(False))
    inputs = [*_ids(w, "input_ids"), w.info("encoder_hidden_states", ["batch", "frames", HIDDEN])]
    inputs += [w.info(f"past_key_values.{kind}", ["batch", GROUPS, kind.split(".")[1], DEPTH]) for kind in kinds]
    return w.save(path, [*inputs, w.info("use_cache_branch", [1], bool)], outputs)


def running_sum(path):
    """A streaming model: `y` is twice the sum of all `x` so far."""
    w = _Writer()
    w("Mul", w("Add", "x", "h", outputs=["hn"]), 2.0, outputs=["y"])
    return w.save(path, [w.info("x", [1, 3]), w.info("h", ["batch", 3])], ["y", "hn"])


def all_logits(path, ids, **others):
    """At every position, from one call that has no past."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "use_cache_branch": np.array([False]), **others}
    known["position_ids"] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape).copy()
    empty = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
    feeds = {
        x.name: known[x.name] if x.name in known else np.zeros((len(ids), GROUPS, 0, DEPTH), empty[x.type])
        for x in session.get_inputs()
    }
    return session.run(None, feeds)[0].astype(np.float32)
