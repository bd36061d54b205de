// Stands in for the code in Grafana that turns a dashboard's JSON into a scene.
import * as scenes from "@grafana/scenes";

const HIDDEN = 2;

function toVariable(json) {
  const { name, label, description, current, includeAll, allValue, hide, query } = json;
  const common = {
    ...{ name, label, description, includeAll, allValue },
    // The one higher value puts a variable in a menu, which the renderer does not have.
    hide: Math.min(hide ?? 0, HIDDEN),
    value: current.value,
    text: current.text,
    isMulti: json.multi,
    defaultToAll: Boolean(includeAll),
  };
  switch (json.type) {
    case "query": {
      const { datasource, sort, refresh } = json;
      return new scenes.QueryVariable({ ...common, query, datasource, sort, refresh });
    }
    case "custom":
      return new scenes.CustomVariable({ ...common, query });
    case "datasource":
      return new scenes.DataSourceVariable({ ...common, pluginId: query });
    default:
      throw new Error(`the renderer has no variable of type ${json.type}`);
  }
}

function toGridItem(panel) {
  const { x, y, w: width, h: height } = panel.gridPos;
  const queries = new scenes.SceneQueryRunner({
    datasource: panel.datasource,
    queries: panel.targets,
    maxDataPoints: panel.maxDataPoints,
    maxDataPointsFromWidth: true,
    minInterval: panel.interval,
    dataLayerFilter: { panelId: panel.id },
  });
  const body = new scenes.VizPanel({
    key: `panel-${panel.id}`,
    title: panel.title,
    description: panel.description,
    pluginId: panel.type,
    options: panel.options,
    fieldConfig: panel.fieldConfig ?? { defaults: {}, overrides: [] },
    $data: new scenes.SceneDataTransformer({
      transformations: panel.transformations ?? [],
      $data: queries,
    }),
  });
  return new scenes.SceneGridItem({ x, y, width, height, body });
}

/** A collapsed row holds its panels. Those of an open row follow it in the list. */
function toLayout(panels) {
  const children = [];
  let row;
  for (const panel of panels) {
    if (panel.type === "row") {
      row = new scenes.SceneGridRow({
        title: panel.title,
        y: panel.gridPos.y,
        isCollapsed: panel.collapsed,
        children: panel.panels.map(toGridItem),
      });
      children.push(row);
    } else if (row) {
      row.setState({ children: [...row.state.children, toGridItem(panel)] });
    } else {
      children.push(toGridItem(panel));
    }
  }
  return new scenes.SceneGridLayout({ children });
}

function toAnnotationLayer(query) {
  const { name, enable: isEnabled } = query;
  return new scenes.dataLayers.AnnotationsDataLayer({ name, query, isEnabled });
}

export function toScene({ time, timezone, templating, annotations, panels }) {
  return new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange({ ...time, timeZone: timezone }),
    $variables: new scenes.SceneVariableSet({ variables: templating.list.map(toVariable) }),
    $data: new scenes.SceneDataLayerSet({ layers: annotations.list.map(toAnnotationLayer) }),
    controls: [
      new scenes.VariableValueSelectors({}),
      new scenes.SceneControlsSpacer(),
      new scenes.SceneTimePicker({}),
      new scenes.SceneRefreshPicker({}),
    ],
    body: toLayout(panels),
  });
}
