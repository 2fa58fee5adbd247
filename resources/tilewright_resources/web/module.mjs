// Half-width floats are given as their bits, and a bool as a byte that is 0 or 1.
const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  float16: Uint16Array, bfloat16: Uint16Array, float32: Float32Array, float64: Float64Array,
};
const ALSO_TAKEN = { uint8: "Uint8ClampedArray", float16: "Float16Array" };
const CAUSES = {
  1: "an index in its data lies outside the tensor that it addresses, or it took a branch made for other shapes",
  14: "its tensors do not fit together at these sizes",
  15: "a size that depends on its data has passed its bound",
  16: "its context has no room for these tokens; rewind or reset it, or compile it with a larger --context",
};
const OVER_BOUND = 15, PAGE = 65536, ALIGNMENT = 64;

/** The library returned `status`. */
export class RunError extends Error {
  constructor(model, status, detail = "") {
    super(`model '${model}' failed: ${CAUSES[status] ?? `status ${status}`}${detail && `: ${detail}`}`);
    Object.assign(this, { name: "RunError", status, detail });
  }
}

/** The library's first model. */
export async function load(source = locate()) {
  const { exports } = await instantiate(await source, { env: { clock: () => performance.now() / 1000 } });
  if (exports[`${LIBRARY.name}_fingerprint`]?.() !== LIBRARY.fingerprint) {
    throw new Error(`this is not the ${LIBRARY.name}.wasm that was exported with this module; a cache may hold another`);
  }
  return modelOf(new Library(exports));
}

async function instantiate(source, imports) {
  if (typeof source === "string" || source instanceof URL) source = await opened(source);
  const isResponse = kindOf(source) === "Response";
  if (isResponse && !source.ok) throw new Error(`cannot fetch ${source.url}: status ${source.status}`);
  try {
    // A browser compiles a stream as it arrives, and keeps the code for the next visit.
    const made = await (isResponse && source.headers.get("content-type") === "application/wasm"
      ? WebAssembly.instantiateStreaming(source, imports)
      : WebAssembly.instantiate(isResponse ? await source.arrayBuffer() : source, imports));
    return made.instance ?? made;
  } catch (cause) {
    if (!(cause instanceof WebAssembly.CompileError)) throw cause;
    const causes = "It is damaged, or a server sent a page in its place, or WebAssembly with SIMD is not allowed here";
    throw new Error(`cannot compile ${LIBRARY.name}.wasm. ${causes}: ${cause.message}`, { cause });
  }
}

async function opened(place) {
  if (!globalThis.process?.versions?.node || /^(https?|data|blob):/.test(place)) return fetch(place);
  // Named so that no bundler looks for it.
  const fs = await import(/* webpackIgnore: true */ /* @vite-ignore */ ["node:fs", "promises"].join("/"));
  return fs.readFile(/^file:/.test(place) ? new URL(place) : place);
}

/** One instance. Calls never overlap, so its models share the workspace, and all copies of a model their tensors. */
class Library {
  constructor(exports) {
    this.exports = exports;
    this.end = exports.memory.buffer.byteLength;
    this.shared = LIBRARY.pools.map((pool) => (pool.kind === "state" ? null : this.allocate(pool.bytes, pool.alignment)));
    this.sides = new Map();
  }

  allocate(bytes, alignment = ALIGNMENT) {
    const { memory } = this.exports, start = Math.ceil(this.end / alignment) * alignment;
    const lacking = start + bytes - memory.buffer.byteLength;
    try {
      if (lacking > 0) memory.grow(Math.ceil(lacking / PAGE));
    } catch (cause) {
      throw new RangeError(`${LIBRARY.name} needs ${start + bytes} bytes of memory, and is not given them`, { cause });
    }
    this.end = start + bytes;
    return start;
  }

  view(Type, address, length) {
    return new Type(this.exports.memory.buffer, address, length);
  }

  struct(pointers) {
    const address = this.allocate(4 * pointers.length, 4);
    this.view(Uint32Array, address, pointers.length).set(pointers);
    return address;
  }

  /** Room for some tensors at their greatest, and for their sizes, with the struct that points to them all. */
  side(tensors, sizeCount) {
    if (!this.sides.has(tensors)) {
      const places = tensors.map((x) => this.allocate(product(x.shape) * ARRAYS[x.dtype].BYTES_PER_ELEMENT));
      const sizes = this.allocate(4 * sizeCount);
      this.sides.set(tensors, { places, sizes, struct: this.struct([...places, sizes]) });
    }
    return this.sides.get(tensors);
  }
}

function modelOf(library, name = LIBRARY.models[0].name) {
  const names = LIBRARY.models.map((x) => x.name), entry = LIBRARY.models[names.indexOf(name)];
  if (!entry) throw new RangeError(`the library has no model '${name}'; it has ${names.join(", ")}`);
  const { given = [], found = [], inner = [] } = entry.sizes ?? {};
  const inputs = library.side(entry.inputs, given.length), outputs = library.side(entry.outputs, found.length);
  const own = (pool) => library.allocate(entry.stateful ? pool.bytes : 0, pool.alignment);
  const pools = library.struct(LIBRARY.pools.map((pool, n) => library.shared[n] ?? own(pool)));
  const exported = (verb) => library.exports[`${name}_${verb}`];
  let stepSeconds;

  function call(verb, ...args) {
    const status = exported(verb)(...args);
    if (!status) return;
    const bounds = [...found, ...inner].map((size) => `${size.name} may be ${size.most}`).join(", ");
    throw new RunError(name, status, status === OVER_BOUND ? `at most, ${bounds}; compile it with a larger --max-size` : "");
  }

  function give(tensors) {
    const arrays = accepted(entry, tensors), sizes = sizesOf(entry, arrays);
    arrays.forEach(({ data }, n) => {
      if (data.length) library.view(Uint8Array, inputs.places[n]).set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    });
    library.view(Int32Array, inputs.sizes, given.length).set(given.map((size) => sizes.get(size.name)));
    return sizes;
  }

  const model = {
    name,
    models: names,
    inputs: entry.inputs.map(described),
    outputs: entry.outputs.map(described),
    sizes: given.map(({ name, least, most, typical }) => ({ name, least, most, typical })),
    context: entry.context?.positions ?? null,
    model: (other = name) => modelOf(library, other),
    reset: () => call("reset", pools),
    checkWeights: () => library.exports[`${LIBRARY.name}_weights_crc`]() >>> 0 === LIBRARY.weights_crc,

    run(tensors = {}) {
      const sizes = give(tensors);
      call("run", inputs.struct, outputs.struct, pools);
      library.view(Int32Array, outputs.sizes, found.length).forEach((n, place) => sizes.set(found[place].name, n));
      return Object.fromEntries(entry.outputs.map((tensor, n) => {
        const shape = formsOf(tensor).map((form) => Math.max(0, sizeOf(form, sizes)));
        const copy = library.view(ARRAYS[tensor.dtype], outputs.places[n], product(shape)).slice();
        return [tensor.name, Object.defineProperty(copy, "shape", { value: shape, writable: true, configurable: true })];
      }));
    },

    profile(tensors = {}) {
      stepSeconds ??= library.allocate(8 * entry.steps.length);
      give(tensors);
      call("profile", inputs.struct, outputs.struct, pools, stepSeconds);
      const seconds = library.view(Float64Array, stepSeconds, entry.steps.length);
      return entry.steps.map((step, n) => ({ step, seconds: seconds[n] }));
    },

    get length() {
      return entry.context ? exported("length")(pools) : null;
    },

    rewind(length) {
      if (!entry.context) throw new TypeError(`model '${name}' has no context; compile it with --context`);
      if (!entry.context.rewinds) throw new TypeError(`model '${name}' has a state beside its caches, so it can only be reset`);
      if (!(Number.isInteger(length) && length >= 0 && length <= model.length)) {
        throw new RangeError(`model '${name}' has filled ${model.length} positions, so it cannot keep ${length}`);
      }
      call("rewind", pools, length);
    },

    seed(seed) {
      if (entry.random) call("seed", pools, BigInt(seed));
    },
  };
  model.reset();
  return model;
}

function described(tensor) {
  const shape = formsOf(tensor).map((form) => (Array.isArray(form) ? null : form)), { name, dtype, quantization } = tensor;
  const steps = quantization && { scale: quantization.scale, zeroPoint: quantization.zero_point };
  const each = tensor.channel_quantization;
  const channels = each && { axis: each.axis, scales: [...each.scales], zeroPoints: [...each.zero_points] };
  return { name, dtype, Type: ARRAYS[dtype], shape, ...steps, ...channels };
}

/** Each input in order, as its data and any shape that it was given with. */
function accepted(entry, tensors) {
  const names = entry.inputs.map((x) => x.name), isList = Array.isArray(tensors);
  const takes = (rest) => new TypeError(`model '${entry.name}' takes the inputs ${JSON.stringify(names)}${rest}`);
  if (Object(tensors) !== tensors || ArrayBuffer.isView(tensors)) throw takes(` by name, but was given ${kindOf(tensors)}`);
  if (isList && tensors.length !== names.length) throw takes(`, but was given ${tensors.length} arrays`);
  const named = new Map(isList ? names.map((x, n) => [x, tensors[n]]) : tensors instanceof Map ? tensors : Object.entries(tensors));
  for (const name of named.keys()) if (!names.includes(name)) throw takes(`, and has none named '${name}'`);
  return entry.inputs.map(({ name, dtype }) => {
    const value = named.get(name);
    if (value === undefined) throw takes(`, but '${name}' is missing`);
    const data = value?.data ?? value, shape = value?.shape ?? value?.dims;
    if (![ARRAYS[dtype].name, ALSO_TAKEN[dtype]].includes(kindOf(data))) {
      throw new TypeError(`input '${name}' must be ${dtype}, as ${ARRAYS[dtype].name}, but is ${kindOf(data)}`);
    }
    if (shape !== undefined && !(Array.isArray(shape) && shape.every(Number.isInteger))) {
      throw new TypeError(`the shape of input '${name}' must be an array of whole numbers`);
    }
    return { data, shape };
  });
}

/** The sizes by name: from the shapes that were given, or else from an array's length where that leaves no doubt. */
function sizesOf(entry, arrays) {
  const { given = [], conditions = [] } = entry.sizes ?? {}, sizes = new Map(), owners = new Map();
  const inputs = entry.inputs.map((tensor, n) => ({ name: tensor.name, forms: formsOf(tensor), ...arrays[n] }));
  const mismatch = ({ name, forms }, actual) => new RangeError(`input '${name}' must have shape [${forms.join(", ")}], but ${actual}`);
  const note = (size, n, owner) => {
    if (!sizes.has(size)) sizes.set(size, n), owners.set(size, owner);
    if (sizes.get(size) !== n) throw new RangeError(`${size} is ${sizes.get(size)} in input '${owners.get(size)}', but ${n} in input '${owner}'`);
  };
  for (const input of inputs.filter((x) => x.shape)) {
    const { name, forms, shape } = input;
    if (shape.length !== forms.length || forms.some((form, n) => typeof form === "number" && form !== shape[n])) {
      throw mismatch(input, `has [${shape.join(", ")}]`);
    }
    forms.forEach((form, n) => typeof form === "string" && note(form, shape[n], name));
  }
  // One input may settle a size that another needs.
  for (let known = -1; known < sizes.size && sizes.size < given.length; ) {
    known = sizes.size;
    for (const input of inputs) {
      const open = input.forms.filter((form) => typeof form === "string" && !sizes.has(form));
      const rest = product(input.forms.filter((form) => !open.includes(form)).map((form) => sizeOf(form, sizes)));
      if (new Set(open).size !== 1 || !rest) continue;
      const n = Math.round((input.data.length / rest) ** (1 / open.length));
      if (rest * n ** open.length !== input.data.length) throw mismatch(input, `has ${input.data.length} elements`);
      note(open[0], n, input.name);
    }
  }
  for (const { name, least, most } of given) {
    if (!sizes.has(name)) {
      const input = inputs.find((x) => x.forms.includes(name));
      throw mismatch(input, `its length does not tell ${name}; give it as { data, shape }`);
    }
    const n = sizes.get(name);
    if (n < least || n > most) throw new RangeError(`${name} is ${n} in input '${owners.get(name)}', but its range is ${least}..${most}`);
  }
  for (const input of inputs) {
    const count = product(input.forms.map((form) => sizeOf(form, sizes)));
    if (count !== input.data.length) throw mismatch(input, `has ${input.data.length} elements, and not ${count}`);
  }
  for (const { margin, text } of conditions) {
    if (sizeOf(margin, sizes) >= 0) continue;
    throw new RangeError(`model '${entry.name}' cannot run with ${[...sizes].map((x) => x.join(" = ")).join(", ")}: ${text}`);
  }
  return sizes;
}

/** Of a number, a name, or an operator and its operands. */
function sizeOf(form, sizes) {
  if (!Array.isArray(form)) return typeof form === "string" ? sizes.get(form) : form;
  const operands = form.slice(1).map((part) => sizeOf(part, sizes));
  if (form[0] === "//") return operands[1] ? Math.floor(operands[0] / operands[1]) : 0;
  return form[0] === "+" ? operands.reduce((a, b) => a + b) : form[0] === "*" ? product(operands) : Math.max(...operands);
}

const formsOf = (tensor) => tensor.dimensions ?? tensor.shape;
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
// Unlike `instanceof`, this knows the arrays of other frames.
const kindOf = (value) => Object.prototype.toString.call(value).slice(8, -1);
