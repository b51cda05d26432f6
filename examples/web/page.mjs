import { Training } from "./training.mjs";

const element = (id) => document.getElementById(id);
const form = document.querySelector("form");
export const losses = [];
let training;
let stopping = false;

function say(text, failed = false) {
  element("status").textContent = text;
  element("status").classList.toggle("failed", failed);
}

function draw(lastStep) {
  const finite = losses.filter(Number.isFinite);
  const highest = finite.reduce((a, b) => Math.max(a, b), 0);
  const lowest = finite.reduce((a, b) => Math.min(a, b), 0);
  const x = (index) => 60 + (630 * index) / Math.max(lastStep - 1, 1);
  const y = (loss) => 265 - (250 * (loss - lowest)) / (highest - lowest || 1);
  const points = losses.flatMap((loss, i) => (Number.isFinite(loss) ? [`${x(i)},${y(loss)}`] : []));
  element("curve").setAttribute("points", points.join(" "));
  element("highest").textContent = Number(highest.toPrecision(3));
  element("lowest").textContent = Number(lowest.toPrecision(3));
  element("last").textContent = lastStep;
}

// One piece of work at a time, with its error on the page.
async function exclusively(work) {
  element("train").disabled = element("download").disabled = true;
  try {
    await work();
  } catch (error) {
    say(error.message ?? String(error), true);
  }
  element("stop").disabled = true;
  element("train").disabled = !training;
  element("download").disabled = !losses.length;
}

async function train() {
  const [provider, batchSize] = [form.provider.value, form.batchSize.valueAsNumber];
  const lastStep = losses.length + form.steps.valueAsNumber;
  stopping = element("stop").disabled = false;
  say(`Starting on ${provider}…`);
  await training.use(provider);
  while (losses.length < lastStep && !stopping) {
    const start = performance.now();
    losses.push(await training.step(batchSize));
    const time = `${Math.round(performance.now() - start)} ms on ${provider}`;
    say(`Step ${losses.length} of ${lastStep}: loss ${losses.at(-1).toPrecision(4)}, ${time}.`);
    draw(lastStep);
    await new Promise((resolve) => setTimeout(resolve)); // so that the page can paint
  }
}

async function download() {
  const href = URL.createObjectURL(new Blob([await training.tunedModel()]));
  Object.assign(document.createElement("a"), { href, download: "tuned.onnx" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  exclusively(train);
});
element("stop").addEventListener("click", () => (stopping = true));
element("download").addEventListener("click", () => exclusively(download));

exclusively(async () => {
  if (!(await navigator.gpu?.requestAdapter())) form.provider.value = "wasm";
  training = await Training.load(new URL("data", location.href));
  const { name, samples, offsets } = training.plan;
  say(`${name}: ${Object.keys(offsets).length} tensors will learn from ${samples} samples.`);
});
