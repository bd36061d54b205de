// Stands in for the panel plugins' registration. A field option that is not listed here is dropped.
import * as data from "@grafana/data";
import { Empty, Stat, Table, TimeSeries } from "./panels.jsx";
import { StateTimeline } from "./timeline.jsx";

const noEditor = () => null;
const onlyNumbers = { shouldApply: (field) => field.type === "number" };

function option(path, process = data.identityOverrideProcessor, more = {}) {
  const editors = { editor: noEditor, override: noEditor };
  return { id: path, path, name: path, process, shouldApply: () => true, ...editors, ...more };
}

// A panel with no thresholds of its own gets these, so it can turn green or red by accident.
const GRAFANAS_THRESHOLDS = {
  mode: "absolute",
  steps: [
    { value: -Infinity, color: "green" },
    { value: 80, color: "red" },
  ],
};

data.standardFieldConfigEditorRegistry.setInit(() => [
  option("displayName", data.displayNameOverrideProcessor, {
    settings: { expandTemplateVars: true },
  }),
  option("unit", data.stringOverrideProcessor),
  option("min", data.numberOverrideProcessor, onlyNumbers),
  option("max", data.numberOverrideProcessor, onlyNumbers),
  option("decimals", data.numberOverrideProcessor, onlyNumbers),
  option("noValue", data.stringOverrideProcessor),
  option("links", data.dataLinksOverrideProcessor),
  option("color"),
  option("mappings", data.valueMappingsOverrideProcessor, { defaultValue: [] }),
  option("thresholds", data.thresholdsOverrideProcessor, { defaultValue: GRAFANAS_THRESHOLDS }),
]);
data.standardEditorsRegistry.setInit(() =>
  ["text", "number", "boolean", "radio", "select", "slider"].map((id) => ({
    id,
    name: id,
    editor: noEditor,
  })),
);

function plugin(component, customDefaults = {}, standardOptions = {}) {
  return new data.PanelPlugin(component).useFieldConfig({
    standardOptions,
    useCustomConfig(builder) {
      for (const [path, defaultValue] of Object.entries(customDefaults)) {
        builder.addCustomEditor(option(path, undefined, { defaultValue }));
      }
    },
  });
}

const TABLE_DEFAULTS = {
  align: "auto",
  inspect: false,
  cellOptions: { type: "auto" },
  width: undefined,
  minWidth: undefined,
  wrapText: false,
};
const GRAPH_DEFAULTS = {
  drawStyle: "line",
  lineInterpolation: "linear",
  lineWidth: 1,
  fillOpacity: 0,
  showPoints: "auto",
  pointSize: 5,
  axisPlacement: "auto",
};

export const plugins = {
  stat: plugin(Stat).setNoPadding(),
  table: plugin(Table, TABLE_DEFAULTS),
  timeseries: plugin(TimeSeries, GRAPH_DEFAULTS, {
    color: { defaultValue: { mode: "palette-classic" } },
  }).setDataSupport({ annotations: true }),
  "state-timeline": plugin(StateTimeline),
  logs: plugin(Empty),
};
for (const [id, each] of Object.entries(plugins)) {
  each.meta = { id, name: id, info: { version: "13.2.3" } };
}
