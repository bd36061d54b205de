// Bundles the page, with Grafana's libraries, into build/.
import { build } from "esbuild";

const stubs = "./page/stubs.js";

await build({
  absWorkingDir: import.meta.dirname,
  entryPoints: ["page/main.jsx", "page/index.html"],
  outdir: "build",
  bundle: true,
  format: "esm",
  jsx: "automatic",
  logLevel: "error",
  alias: {
    "monaco-editor": stubs,
    "@grafana/assistant": stubs,
    "@grafana/plugin-compat/datasources": stubs,
    "react-router-dom-v5-compat": "react-router-dom",
  },
  loader: {
    ".html": "copy",
    ".png": "dataurl",
    ".svg": "dataurl",
    ".ttf": "empty",
  },
  define: { "process.env.NODE_ENV": '"production"', global: "window" },
});
