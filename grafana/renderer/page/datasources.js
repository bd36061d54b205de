// The Prometheus datasource is Grafana's. Those for Loki and Tempo are stand-ins with no server.
import { createDataFrame, DataSourceApi } from "@grafana/data";
import { PrometheusDatasource } from "@grafana/prometheus";
import { config } from "@grafana/runtime";
// Grafana's start-up code calls these two, which the package does not export.
import { setDataSourcePluginImporter } from "../../node_modules/@grafana/runtime/dist/esm/services/dataSource/dataSource.mjs";
import { initDataSourceInstanceSettings } from "../../node_modules/@grafana/runtime/dist/esm/services/dataSource/settings.mjs";

class Loki extends DataSourceApi {
  async query() {
    return { data: [] };
  }
}

/** Answers with one row of placeholders, in the columns that Grafana gives to a table of spans. */
class Tempo extends DataSourceApi {
  async query({ targets: [{ query }] }) {
    const column = (name, displayNameFromDS, custom) => ({
      name,
      values: [name === "time" ? Date.now() : "…"],
      config: { displayNameFromDS, custom },
    });
    const named = query.matchAll(/\b(?:span|resource)\.([\w.]+)/g);
    const attributes = [...new Set([...named].map(([, name]) => name))].sort();
    const fields = [
      column("traceIdHidden", undefined, { hideFrom: { viz: true } }),
      column("traceService", "Trace Service", { width: 200 }),
      column("traceName", "Trace Name", { width: 200 }),
      column("spanID", "Span ID", { width: 200 }),
      column("time", "Start time"),
      column("name", "Name"),
      ...attributes.map((name) => column(name, name)),
      column("duration", "Duration", { width: 120 }),
    ];
    return { data: [createDataFrame({ fields })] };
  }
}

const CLASSES = { prometheus: PrometheusDatasource, loki: Loki, tempo: Tempo };

export function installDatasources(kinds) {
  const settings = kinds.map((type, index) => ({
    id: index + 1,
    // Not the uid that the dashboard was saved with, as in any Grafana that imports it.
    uid: `my-${type}`,
    type,
    name: type[0].toUpperCase() + type.slice(1),
    isDefault: index === 0,
    access: "proxy",
    url: "",
    jsonData: {},
    meta: { id: type, metrics: true, annotations: true, info: { logos: {} } },
  }));
  config.datasources = Object.fromEntries(settings.map((each) => [each.name, each]));
  initDataSourceInstanceSettings(config.datasources, settings[0].name);
  setDataSourcePluginImporter(async ({ id }) => ({ DataSourceClass: CLASSES[id], components: {} }));
}
