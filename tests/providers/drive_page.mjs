// node drive_page.mjs CHROMIUM URL PROVIDERS STEPS BATCH_SIZE FOLDER: use the example page as a
// visitor does, with STEPS on each of the comma-separated PROVIDERS in turn. Prints the losses,
// and leaves tuned.onnx and page.png in FOLDER.
import { createRequire } from "node:module";

const require = createRequire(new URL("../../examples/web/", import.meta.url));
const { chromium } = require("playwright-core");
const [executablePath, url, providers, steps, batchSize, folder] = process.argv.slice(2);
const args = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: 900, height: 680 } });
  page.setDefaultTimeout(1_200_000);
  page.on("console", (message) => console.error(message.text()));
  page.on("pageerror", (error) => console.error(error));
  const finished = async () => {
    await page.waitForSelector("#train:enabled, .failed");
    if (await page.isVisible(".failed")) throw new Error(await page.textContent("#status"));
  };
  await page.goto(url);
  await finished();
  await page.fill("[name=steps]", steps);
  await page.fill("[name=batchSize]", batchSize);
  for (const provider of providers.split(",")) {
    await page.selectOption("[name=provider]", provider);
    await page.click("#train");
    await finished();
  }
  const [file] = await Promise.all([page.waitForEvent("download"), page.click("#download")]);
  await file.saveAs(`${folder}/${file.suggestedFilename()}`);
  await page.screenshot({ path: `${folder}/page.png` });
  console.log(JSON.stringify(await page.evaluate(async () => (await import("./page.mjs")).losses)));
} finally {
  await browser.close();
}
