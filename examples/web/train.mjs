// node train.mjs step.onnx state.safetensors batches.json: train with onnxruntime-web.
import { readFileSync } from "node:fs";
import { InferenceSession, Tensor } from "onnxruntime-web";

const [step, initial, batches] = process.argv.slice(2).map((path) => readFileSync(path));
const types = { F32: Float32Array, F64: Float64Array, I64: BigInt64Array };
const start = 8 + initial.readUInt32LE(0); // safetensors: a length, a JSON header, the data
const feeds = {};
for (const [name, x] of Object.entries(JSON.parse(initial.subarray(8, start)))) {
  const bytes = Uint8Array.from(initial.subarray(...x.data_offsets.map((at) => start + at)));
  feeds[name] = new Tensor(new types[x.dtype](bytes.buffer), x.shape);
}

const session = await InferenceSession.create(step);
for (const batch of JSON.parse(batches)) {
  for (const [name, x] of Object.entries(batch)) feeds[name] = new Tensor(x.type, x.data, x.dims);
  const results = await session.run(feeds);
  for (const [name, value] of Object.entries(results)) {
    if (name.startsWith("next/")) feeds[`state/${name.slice(5)}`] = value;
  }
  console.log(results.loss.data[0]);
}
