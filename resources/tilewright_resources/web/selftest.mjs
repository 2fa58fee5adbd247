const hashed = (n) => {
  const bits = Math.imul(n, 2654435761);
  return Math.imul(bits ^ (bits >>> 15), 2246822519) >>> 0;
};

/** Floats lie in [0, 1). Wide integers are often indices, so they are at most `largestIndex`. */
function generated({ dtype, Type }, { shape, seed, usual }, largestIndex) {
  const data = new Type(shape.reduce((a, b) => a * b, 1)), bits = 8 * Type.BYTES_PER_ELEMENT;
  const element = (x) => {
    if (dtype === "float16") return 0x3800 | (x >>> 22);
    if (dtype === "bfloat16") return 0x3f00 | (x >>> 25);
    if (dtype.startsWith("float")) return (x >>> 8) / 2 ** 24;
    return bits >= 32 ? (x >>> 16) % (largestIndex + 1) : x >>> (dtype === "bool" ? 31 : 32 - bits);
  };
  const typed = dtype.endsWith("int64") ? BigInt : Number;
  for (let n = 0; n < data.length; n++) data[n] = typed(usual ?? element(hashed(n + seed)));
  return { data, shape };
}

function numberOf(element, dtype) {
  const fromBits = (bits) => new Float32Array(Uint32Array.of(bits).buffer)[0];
  if (dtype === "float16") return fromBits(((element & 0x8000) << 16) | ((element & 0x7fff) << 13)) * 2 ** 112;
  return dtype === "bfloat16" ? fromBits(element << 16) : Number(element);
}

function* faultsOf(model, { inputs, largestIndex, outputs }) {
  let results;
  try {
    model.reset();
    results = model.run(model.inputs.map((tensor, n) => generated(tensor, inputs[n], largestIndex)));
  } catch (error) {
    if (outputs || !(error instanceof RunError)) yield error.message;
    return;
  }
  if (!outputs) yield `${model.name} took inputs that it should refuse`;
  for (const [n, { samples, allowed }] of (outputs ?? []).entries()) {
    const { name, dtype } = model.outputs[n];
    const wrong = samples.find(([at, known]) => !(Math.abs(numberOf(results[name][at], dtype) - known) <= allowed));
    if (wrong) yield `${model.name}: ${name}[${wrong[0]}] is ${numberOf(results[name][wrong[0]], dtype)}, but should be ${wrong[1]}`;
  }
}

const first = await load();
/** Empty if the test has passed. */
export const faults = CASES.flatMap(([name, cases]) => {
  const model = first.model(name);
  return cases.flatMap((each) => [...faultsOf(model, each)]);
});
if (!first.checkWeights()) faults.push("the weights are damaged");
console.log([...faults, faults.length ? "FAILED" : "passed"].join("\n"));
if (faults.length && globalThis.process) process.exitCode = 1;
