// The page. draw.js gives it `window.setup`, and asks `window.renderer` how far it has got.
import { ThemeContext } from "@grafana/data";
import { config, LocationServiceProvider, locationService } from "@grafana/runtime";
import { SceneGridRow, sceneGraph, UrlSyncContextProvider, VizPanel } from "@grafana/scenes";
import { GlobalStyles, PortalContainer } from "@grafana/ui";
import { createRoot } from "react-dom/client";
import { Router } from "react-router-dom";
import "uplot/dist/uPlot.min.css";
import { queryLog } from "./backend.js";
import { installDatasources } from "./datasources.js";
import { annotationsIn } from "./panels.jsx";
import { installRuntime } from "./runtime.js";
import { toScene } from "./scene.js";

const { dashboard, datasourceKinds, expand } = window.setup;
installDatasources(datasourceKinds);
const scene = toScene(dashboard);
await installRuntime(dashboard, scene);

const find = (kind) => sceneGraph.findAllObjects(scene, (each) => each instanceof kind);
const collapsedRows = () => find(SceneGridRow).filter((row) => row.state.isCollapsed);
const shownPanels = () => find(VizPanel).filter((panel) => !panel.parent.parent.state.isCollapsed);
const dataOf = (owner) => owner.state.$data.state.data;

if (expand) {
  for (const row of collapsedRows()) scene.state.body.toggleRow(row);
}

window.renderer = {
  isLoaded: () =>
    document.fonts.status === "loaded" &&
    [scene, ...shownPanels()].every((each) => ["Done", "Error"].includes(dataOf(each)?.state)),
  report: () => ({
    panels: shownPanels().map((panel) => {
      const { error, errors } = dataOf(panel);
      const { key, title } = panel.state;
      return { key, title, error: (errors?.[0] ?? error)?.message ?? null };
    }),
    collapsedRows: collapsedRows().map((row) => row.state.title),
    annotations: annotationsIn(dataOf(scene).series).map(({ title, time }) => ({ title, time })),
    queries: [...queryLog.values()],
  }),
};

createRoot(document.getElementById("root")).render(
  <Router location={locationService.getLocation()} navigator={locationService.getHistory()}>
    <LocationServiceProvider service={locationService}>
      <ThemeContext.Provider value={config.theme2}>
        <GlobalStyles />
        <PortalContainer />
        <div style={{ padding: 16, display: "flex", minHeight: "100vh" }}>
          <UrlSyncContextProvider scene={scene}>
            <scene.Component model={scene} />
          </UrlSyncContextProvider>
        </div>
      </ThemeContext.Provider>
    </LocationServiceProvider>
  </Router>,
);
