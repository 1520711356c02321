// Open the page in headless Chromium, compare its numbers and its drawing with the Python model, and photograph it.
import assert from "node:assert";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { extname } from "node:path";
import { chromium } from "playwright-core";
import { compare, readExpected } from "./compare.js";

const [site, executablePath, screenshot] = process.argv.slice(2);
const expected = readExpected(site);

const TYPES = { ".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm" };
const server = createServer(({ url }, response) => {
  const name = url.slice(1) || "index.html";
  if (!readdirSync(site).includes(name)) return response.writeHead(404).end();
  response.writeHead(200, { "content-type": TYPES[extname(name)] ?? "application/octet-stream" });
  response.end(readFileSync(`${site}/${name}`));
});
await once(server.listen(0, "127.0.0.1"), "listening");

// No other host resolves, so a page that needed a CDN would fail.
const args = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: 1040, height: 700 } });
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("requestfailed", (request) => errors.push(`Could not fetch ${request.url()}`));
  await page.goto(`http://127.0.0.1:${server.address().port}/`);

  for (const type of ["float64", "float32"]) {
    await page.selectOption("#type", type);
    await page.getByText(new RegExp(`predicted in ${type}|did not run`)).waitFor();
    assert.deepEqual(errors, []);
    const [runtime, found] = await page.evaluate(async ([x, type]) => {
      const gp = await import("./gp.js");
      return [gp.runtime, await gp.predict(x, type)];
    }, [expected.x, type]);
    compare(`${runtime} in Chromium ${browser.version()}, ${type}`, type, found, expected);
  }

  // The band covers the dots only if both are drawn, and in the right place.
  const covered = await page.$$eval("#data circle", (dots) => {
    const band = document.querySelector("#band");
    const inside = dots.filter(({ cx, cy }) => band.isPointInFill({ x: cx.baseVal.value, y: cy.baseVal.value }));
    return inside.length / dots.length;
  });
  console.log(`The drawn band covers ${Math.round(100 * covered)}% of the drawn data`);
  assert(covered > 0.9 && (await page.isVisible("#band")) && (await page.isVisible("#mean")));

  await page.hover("svg");
  await page.getByText("At x =").waitFor();
  await page.screenshot({ path: screenshot });
  assert.deepEqual(errors, []);
} finally {
  await browser.close();
  server.close();
}
