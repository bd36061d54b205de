// Stands in for Grafana's start-up code: it provides the services that the libraries expect.
import {
  EventBusSrv,
  locationUtil,
  standardTransformers,
  standardTransformersRegistry,
} from "@grafana/data";
import { initPluginTranslations } from "@grafana/i18n";
import * as runtime from "@grafana/runtime";
import { sceneGraph, sceneUtils } from "@grafana/scenes";
import { catchError, from, map, of } from "rxjs";
import { backendSrv } from "./backend.js";
import { plugins } from "./plugins.js";

function runRequest(datasource, request, query = (each) => datasource.query(each)) {
  const panelData = { request, timeRange: request.range, series: [] };
  return from(query(request)).pipe(
    map(({ data, error, errors }) => ({
      ...panelData,
      state: error ? "Error" : "Done",
      error,
      errors,
      series: data.filter((frame) => frame.meta?.dataTopic !== "annotations"),
    })),
    catchError((error) =>
      of({ ...panelData, state: "Error", error: runtime.toDataQueryError(error) }),
    ),
  );
}

function installTemplates(dashboard, scene) {
  runtime.setTemplateSrv({
    replace: (text, variables, format) => {
      const owner = variables?.__sceneObject?.value.valueOf() ?? scene;
      return sceneGraph.interpolate(owner, text, variables, format);
    },
    containsTemplate: (text) => text?.includes("$"),
    getVariables: () => [],
    getAdhocFilters: () => [],
    updateTimeRange: () => {},
  });
  class DashboardMacro {
    state = { name: "__dashboard", type: "macro" };
    getValue = (key) => dashboard[key];
  }
  sceneUtils.registerVariableMacro("__dashboard", DashboardMacro);
}

function installTransformations() {
  const byId = new Map(Object.values(standardTransformers).map((each) => [each.id, each]));
  standardTransformersRegistry.setInit(() =>
    [...byId].map(([id, each]) => ({ id, name: each.name, transformation: async () => each })),
  );
}

export async function installRuntime(dashboard, scene) {
  const { config } = runtime;
  await initPluginTranslations("renderer");
  config.bootData.user = { ...config.bootData.user, timezone: "browser" };
  window.__grafanaSceneContext = scene;
  runtime.setBackendSrv(backendSrv);
  runtime.setAppEvents(new EventBusSrv());
  runtime.setRunRequest(runRequest);
  runtime.setPluginImportUtils({
    importPanelPlugin: async (id) => plugins[id],
    getPanelPluginFromCache: (id) => plugins[id],
  });
  locationUtil.initialize({
    config,
    getTimeRangeForUrl: () => ({}),
    getVariablesUrlParams: () => ({}),
  });
  installTemplates(dashboard, scene);
  installTransformations();
}
