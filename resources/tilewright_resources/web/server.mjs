// Runs kernels and libraries for the process that started it, and ends when its input does.
// A message in either direction is two lengths, a JSON value, and a block of bytes.
import { readSync, writeSync } from "node:fs";

const PAGE = 65536, LINE = 64, WAKING_MS = 1;
const memory = new WebAssembly.Memory({ initial: 1 });
let codes = new Map(), model, bound;

function reach(end) {
  if (end > memory.buffer.byteLength) memory.grow(Math.ceil((end - memory.buffer.byteLength) / PAGE));
}

function timed(work) {
  const start = performance.now();
  return [work(), (performance.now() - start) / 1000];
}

/** Arrays follow one another in the block. */
function tensorsOf(shapes, block) {
  let end = 0;
  return model.inputs.map(({ Type }, n) => {
    const start = end;
    end += shapes[n].reduce((a, b) => a * b, Type.BYTES_PER_ELEMENT);
    return { data: new Type(block.buffer.slice(start, end)), shape: shapes[n] };
  });
}

// Each gives the reply's value, and then any arrays for its block.
const VERBS = {
  write({ at }, block) {
    reach(at + block.length);
    new Uint8Array(memory.buffer).set(block, at);
  },
  read: ({ at, bytes }) => [null, new Uint8Array(memory.buffer, at, bytes)],
  instantiate({ code, kept }, block) {
    codes = new Map([...codes].filter(([number]) => kept.includes(number)));
    codes.set(code, new WebAssembly.Instance(new WebAssembly.Module(block), { env: { memory } }).exports);
  },
  /** The status of the calls, and the seconds of each. The spans that are `touched` pass through the caches first. */
  call({ calls, touched, end }) {
    reach(end);
    const bytes = new Uint8Array(memory.buffer);
    const functions = calls.map(({ code, symbol }) => codes.get(code)[symbol]);
    for (const [start, stop] of touched) for (let at = start; at < stop; at += LINE) bytes[at] ^= 0;
    const results = calls.map(({ args, guard }, n) => (guard && !bytes[guard] ? [0, 0] : timed(() => functions[n](args, 0))));
    return [[results.some(([status]) => status), results.map(([, seconds]) => seconds)]];
  },

  async load({ url }) {
    model = await (await import(url)).load();
  },
  run({ shapes }, block) {
    const results = model.run(tensorsOf(shapes, block)), arrays = model.outputs.map(({ name }) => results[name]);
    return [arrays.map((array) => array.shape), ...arrays];
  },
  bind({ shapes }, block) {
    bound = tensorsOf(shapes, block);
  },
  /** A short run is repeated, since the first finds the core just woken. A decoder's would fill its context. */
  time() {
    const end = performance.now() + (model.context ? 0 : WAKING_MS);
    let seconds;
    do seconds = timed(() => model.run(bound))[1];
    while (performance.now() < end);
    return [seconds];
  },
  profile: ({ shapes }, block) => [model.profile(tensorsOf(shapes, block))],
  length: () => [model.length],
  reset: () => model.reset(),
  rewind: ({ length }) => model.rewind(length),
  seed: ({ seed }) => model.seed(seed),
};

function receive(count) {
  const data = new Uint8Array(count);
  for (let done = 0, got; done < count; done += got) {
    if (!(got = readSync(0, data, done, Math.min(count - done, 1 << 30)))) process.exit();
  }
  return data;
}

function send(value, arrays) {
  const text = Buffer.from(JSON.stringify(value)), bytes = arrays.reduce((sum, array) => sum + array.byteLength, 0);
  for (const part of [Buffer.concat([Buffer.from(Uint32Array.of(text.length, bytes).buffer), text]), ...arrays]) {
    for (let done = 0; done < part.byteLength; ) done += writeSync(1, part, done, Math.min(part.byteLength - done, 1 << 30));
  }
}

for (;;) {
  const [textBytes, blockBytes] = new Uint32Array(receive(8).buffer);
  const request = JSON.parse(Buffer.from(receive(textBytes)).toString()), block = receive(blockBytes);
  try {
    const [value = null, ...arrays] = (await VERBS[request.verb](request, block)) ?? [];
    send({ value }, arrays);
  } catch ({ name, message, status, detail }) {
    send({ error: { name, message, status, detail } }, []);
  }
}
