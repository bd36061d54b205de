// Usage: node check.js DASHBOARD.json
// Type-checks a dashboard against Grafana's schema, and parses its LogQL and TraceQL.
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { parser as logql } from "@grafana/lezer-logql";
import { parser as traceql } from "@grafana/lezer-traceql";
import ts from "typescript";

const PANEL_SCHEMAS = {
  logs: "Logs",
  stat: "Stat",
  "state-timeline": "StateTimeline",
  table: "Table",
  timeseries: "TimeSeries",
};

// JSON holds an enum's value, not its member, and Grafana fills in options that are left out.
const PRELUDE = `
import type * as schema from "@grafana/schema";
type Json<T> = T extends string ? \`\${T}\` : T extends (infer Item)[] ? Json<Item>[]
  : T extends object ? { [Key in keyof T]?: Json<T[Key]> } : T;
`;

function claim(label, type, value) {
  return { label, source: `const _: Json<${type}> = ${JSON.stringify(value, null, 1)};` };
}

/** A collapsed row holds its own panels. */
function flatten(panels) {
  return panels.flatMap((panel) => [panel, ...(panel.panels ?? [])]);
}

function typeClaims({ panels, annotations, ...rest }) {
  const claims = [claim("dashboard", "schema.Dashboard", rest)];
  for (const panel of flatten(panels)) {
    const { title, type, options, fieldConfig } = panel;
    if (type === "row") {
      claims.push(claim(title, "schema.RowPanel", { ...panel, panels: [] }));
      continue;
    }
    claims.push(claim(title, "schema.Panel", panel));
    const name = PANEL_SCHEMAS[type];
    const types =
      `import("@grafana/schema/dist/esm/raw/composable/${name?.toLowerCase()}` +
      `/panelcfg/x/${name}PanelCfg_types.gen")`;
    claims.push(claim(title, `${types}.Options`, options ?? {}));
    const custom = fieldConfig?.defaults?.custom;
    if (custom) claims.push(claim(title, `${types}.FieldConfig`, custom));
  }
  return claims;
}

function schemaProblems(dashboard) {
  const files = new Map(
    typeClaims(dashboard).map((each, index) => [
      fileURLToPath(new URL(`claim${index}.ts`, import.meta.url)),
      each,
    ]),
  );
  const options = {
    strict: true,
    skipLibCheck: true,
    types: [],
    lib: ["lib.es2022.d.ts"],
    module: ts.ModuleKind.ESNext,
    moduleResolution: ts.ModuleResolutionKind.Bundler,
  };
  const host = ts.createCompilerHost(options);
  host.readFile = (path) =>
    files.has(path) ? PRELUDE + files.get(path).source : ts.sys.readFile(path);
  const program = ts.createProgram([...files.keys()], options, host);
  return ts.getPreEmitDiagnostics(program).map(({ file, messageText }) => {
    const label = files.get(file?.fileName)?.label;
    return `${label}: ${ts.flattenDiagnosticMessageText(messageText, " ")}`;
  });
}

function syntaxProblems({ panels }) {
  const problems = [];
  for (const { title, targets = [] } of flatten(panels)) {
    for (const { datasource, expr, query } of targets) {
      const [parser, text] =
        { loki: [logql, expr], tempo: [traceql, query] }[datasource.type] ?? [];
      parser?.parse(text.replace(/\$\{[^}]+\}|\$\w+/g, ".+")).iterate({
        enter(node) {
          if (node.type.isError) problems.push(`${title}: syntax error at ${node.from} of ${text}`);
        },
      });
    }
  }
  return problems;
}

const dashboard = JSON.parse(readFileSync(process.argv[2], "utf8"));
const problems = [...schemaProblems(dashboard), ...syntaxProblems(dashboard)];
for (const problem of problems) console.error(problem);
process.exitCode = problems.length ? 1 : 0;
