// Draws a dashboard with Grafana's front-end libraries, and prints what it shows as JSON.
// There is no Grafana server. docs/dashboard.md says which parts are stand-ins.
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { chromium } from "playwright-core";
import which from "which";
import { readScreen } from "./screen.js";
import { serve } from "./server.js";

const USAGE = `node draw.js DASHBOARD.json PROMETHEUS_URL [options]
  --picture FILE      save a screenshot
  --url PATH          where to open it, such as '/d/tripwatch?from=now-5m&to=now'
  --now SECONDS       the Unix time that the browser believes
  --height PIXELS     of the window, which is 1600 wide (default 900)
  --datasources LIST  the kinds that exist (default prometheus,loki,tempo)
  --expand            open the collapsed rows`;
const NO_BACKGROUND_NETWORKING = [
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-gpu",
  "--disable-quic",
  "--disable-sync",
  "--no-first-run",
];
const TIMEOUT_MS = 100_000;

const { values: options, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    picture: { type: "string" },
    url: { type: "string", default: "/d/dashboard" },
    now: { type: "string" },
    height: { type: "string", default: "900" },
    datasources: { type: "string", default: "prometheus,loki,tempo" },
    expand: { type: "boolean", default: false },
  },
});
if (positionals.length !== 2) {
  console.error(USAGE);
  process.exit(2);
}
const [dashboardFile, prometheusUrl] = positionals;
const setup = {
  dashboard: JSON.parse(readFileSync(dashboardFile, "utf8")),
  datasourceKinds: options.datasources.split(","),
  expand: options.expand,
};

/** Waits until no query is out and the page has stopped changing. */
async function settle(page) {
  let before;
  for (const deadline = Date.now() + TIMEOUT_MS; Date.now() < deadline; ) {
    await page.waitForFunction(() => window.renderer?.isLoaded(), null, { polling: 100 });
    const html = await page.evaluate(() => document.body.innerHTML);
    if (html === before) return;
    before = html;
    await page.waitForTimeout(400);
  }
  throw new Error("the page never stopped changing");
}

const server = await serve(prometheusUrl);
const browser = await chromium.launch({
  executablePath: await which("chromium"),
  args: NO_BACKGROUND_NETWORKING,
});
try {
  const page = await browser.newPage({
    viewport: { width: 1600, height: Number(options.height) },
    locale: "en-GB",
    timezoneId: "UTC",
  });
  page.setDefaultTimeout(TIMEOUT_MS);
  const crashed = new Promise((_, reject) => page.on("pageerror", reject));
  if (options.now) await page.clock.setFixedTime(Number(options.now) * 1000);
  await page.addInitScript((setup) => Object.assign(window, { setup }), setup);
  const address = `http://127.0.0.1:${server.address().port}${options.url}`;
  await Promise.race([crashed, page.goto(address).then(() => settle(page))]);
  if (options.picture) await page.screenshot({ path: options.picture });
  console.log(JSON.stringify(await page.evaluate(readScreen), null, 2));
} finally {
  await browser.close();
  server.close();
}
