// Stands in for the panel plugins, which Grafana does not publish. Each wraps Grafana's component.
import {
  applyNullInsertThreshold,
  cacheFieldDisplayNames,
  DataFrameView,
  getFieldDisplayValues,
  nullToValue,
} from "@grafana/data";
import { BigValue, TimeSeries as Graph, useTheme2 } from "@grafana/ui";
import { TableNG } from "@grafana/ui/unstable";
import { useLayoutEffect, useMemo } from "react";

export function Empty({ fieldConfig }) {
  const style = { display: "grid", placeItems: "center", height: "100%", fontSize: 18 };
  return <div style={{ ...style, opacity: 0.65 }}>{fieldConfig.defaults.noValue ?? "No data"}</div>;
}

export function Stat({ data, options, fieldConfig, replaceVariables, timeZone, width, height }) {
  const theme = useTheme2();
  const [{ display }] = getFieldDisplayValues({
    ...{ fieldConfig, replaceVariables, theme, timeZone },
    reduceOptions: options.reduceOptions,
    data: data.series,
  });
  return <BigValue {...options} {...{ width, height, theme }} value={display} count={1} />;
}

export function Table({ data, options, fieldConfig, timeRange, width, height }) {
  const [frame] = data.series;
  if (!frame?.fields.length) return <Empty fieldConfig={fieldConfig} />;
  cacheFieldDisplayNames(data.series);
  return (
    <TableNG
      {...{ fieldConfig, timeRange, width, height }}
      data={frame}
      cellHeight={options.cellHeight}
      sortBy={options.sortBy}
      noValue={fieldConfig.defaults.noValue}
      structureRev={data.structureRev}
    />
  );
}

/** The frames that hold samples, with a null wherever a step has none. */
export function framesWithGaps(series, timeRange) {
  const limits = { refFieldPseudoMin: +timeRange.from, refFieldPseudoMax: +timeRange.to };
  return series
    .filter((frame) => frame.length)
    .map((frame) => nullToValue(applyNullInsertThreshold({ frame, ...limits })));
}

export function annotationsIn(frames = []) {
  return frames
    .flatMap((frame) => new DataFrameView(frame).toArray())
    .filter((event) => event.time);
}

function drawAnnotations(plot, events) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.setLineDash([5, 5]);
  ctx.strokeStyle = "#f2495c";
  ctx.beginPath();
  for (const { time } of events) {
    const x = plot.valToPos(time, "x", true);
    if (x < bbox.left) continue;
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.restore();
}

function Annotations({ config, events }) {
  useLayoutEffect(() => {
    config.addHook("draw", (plot) => drawAnnotations(plot, events));
  }, [config, events]);
  return null;
}

export function TimeSeries({ data, options, fieldConfig, timeRange, timeZone, width, height }) {
  const frames = useMemo(() => framesWithGaps(data.series, timeRange), [data, timeRange]);
  const events = useMemo(() => annotationsIn(data.annotations), [data]);
  if (!frames.length) return <Empty fieldConfig={fieldConfig} />;
  return (
    <Graph
      // A plot takes its hooks once, so annotations that come late need a new plot.
      key={events.length}
      {...{ frames, options, timeRange, timeZone, width, height }}
      structureRev={data.structureRev}
      legend={options.legend}
    >
      {(config) => <Annotations config={config} events={events} />}
    </Graph>
  );
}
