// Serves the page on loopback, and passes its queries on to Prometheus.
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer, request as httpRequest } from "node:http";
import { extname, join } from "node:path";

const BUILD = join(import.meta.dirname, "build");
const PACKAGES = join(import.meta.dirname, "../node_modules");
const INTER = join(PACKAGES, "@fontsource/inter/files");
const TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".svg": "image/svg+xml",
  ".woff2": "font/woff2",
};

function fileFor(path) {
  if (path.startsWith("/d/")) return join(BUILD, "index.html");
  // Grafana's own font, so that text is cut off here only where Grafana would cut it off.
  if (path.endsWith("/Inter-Regular.woff2")) return join(INTER, "inter-latin-400-normal.woff2");
  if (path.endsWith("/Inter-Medium.woff2")) return join(INTER, "inter-latin-500-normal.woff2");
  const [, icon] = path.split("/img/icons/");
  return icon ? join(PACKAGES, "@grafana/ui/dist/public/img/icons", icon) : join(BUILD, path);
}

async function sendFile(file, response) {
  try {
    const content = await readFile(file);
    response.writeHead(200, { "content-type": TYPES[extname(file)] }).end(content);
  } catch {
    response.writeHead(404).end();
  }
}

function forward(request, response, url) {
  const { method, headers } = request;
  const upstream = httpRequest(url, { method, headers }, (answer) => {
    answer.pipe(response.writeHead(answer.statusCode, answer.headers));
  });
  upstream.on("error", ({ message }) => {
    response.writeHead(502).end(JSON.stringify({ error: message }));
  });
  request.pipe(upstream);
}

export async function serve(prometheusUrl) {
  const server = createServer((request, response) => {
    const { pathname, search } = new URL(request.url, "http://127.0.0.1");
    if (pathname.startsWith("/api/v1/")) {
      forward(request, response, prometheusUrl + pathname + search);
    } else {
      sendFile(fileFor(pathname), response);
    }
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return server;
}
