// One contestant of web.py: node web_runner.mjs RUNTIME MODULE MODEL INPUTS.json
// It prints its outputs and its first times, and then the median time of one turn for each line that it reads.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [runtime, place, model, inputsFile] = process.argv.slice(2);
const TURN_MS = 250, WARMING_MS = 2000;
const ARRAYS = { float32: Float32Array, int8: Int8Array, uint8: Uint8Array, int32: Int32Array, int64: BigInt64Array };
const inputs = JSON.parse(readFileSync(inputsFile)).map(({ name, dtype, shape, data }) => (
  { name, dtype, shape, data: new ARRAYS[dtype](Uint8Array.from(Buffer.from(data, "base64")).buffer) }
));

const RUNTIMES = {
  async tilewright() {
    const loaded = await (await import(pathToFileURL(place))).load();
    const feeds = Object.fromEntries(inputs.map((x) => [x.name, x]));
    return () => {
      const results = loaded.run(feeds);
      return loaded.outputs.map(({ name }) => results[name]);
    };
  },
  async "onnxruntime-web"() {
    const ort = createRequire(place)("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    const session = await ort.InferenceSession.create(readFileSync(model), { executionProviders: ["wasm"], logSeverityLevel: 3 });
    const feeds = Object.fromEntries(inputs.map((x) => [x.name, new ort.Tensor(x.dtype, x.data, x.shape)]));
    return async () => {
      const results = await session.run(feeds);
      return session.outputNames.map((name) => results[name].data);
    };
  },
};

async function turn(run, milliseconds) {
  const times = [], end = performance.now() + milliseconds;
  while (times.length < 3 || performance.now() < end) {
    const start = performance.now();
    await run();
    times.push((performance.now() - start) / 1000);
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}

const start = performance.now(), run = await RUNTIMES[runtime](), outputs = await run();
const first = (performance.now() - start) / 1000;
await turn(run, WARMING_MS); // V8 optimises a function only once it has run for a while.
console.log(JSON.stringify({ first, outputs: outputs.map((x) => Array.from(x, Number)) }));
for await (const _ of createInterface({ input: process.stdin })) console.log(await turn(run, TURN_MS));
