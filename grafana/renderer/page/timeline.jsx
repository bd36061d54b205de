// Stands in for the state timeline. The bars and the axis are drawn here; the names, colours,
// gaps, legend and pager come from Grafana's code.
import { dateTimeFormat, getFieldDisplayName } from "@grafana/data";
import { measureText, Pagination, VizLayout, VizLegend } from "@grafana/ui";
import { useState } from "react";
import { Empty, framesWithGaps } from "./panels.jsx";

const FONT_SIZE = 12;
const AXIS_HEIGHT = 22;
const PAGER_HEIGHT = 40;
const DAY_MS = 86_400_000;
const TICK_STEPS_MS = [1, 5, 15, 60, 180, 1440, 7200].map((minutes) => minutes * 60_000);

/** A row's name, and a bar for each run of equal values. A value lasts until the next sample. */
function toLane(frame, rangeEnd) {
  const [times, field] = frame.fields;
  const changes = [...field.values.keys()].filter(
    (index) => index === 0 || field.values[index] !== field.values[index - 1],
  );
  const bars = changes.map((index, place) => ({
    value: field.values[index],
    start: times.values[index],
    end: times.values[changes[place + 1]] ?? rangeEnd,
  }));
  return {
    name: getFieldDisplayName(field, frame),
    bars: bars
      .filter(({ value }) => value != null)
      .map((bar) => ({ ...bar, ...field.display(bar.value) })),
  };
}

function Axis({ from, to, x, y }) {
  const step = TICK_STEPS_MS.find((each) => (to - from) / each <= 15) ?? to - from;
  const format = step < DAY_MS ? "HH:mm" : "MM/DD";
  const ticks = [];
  for (let time = Math.ceil(from / step) * step; time < to - step / 5; time += step) {
    ticks.push(time);
  }
  return ticks.map((time) => (
    <text key={time} x={x(time)} y={y} textAnchor="middle">
      {dateTimeFormat(time, { format })}
    </text>
  ));
}

function Lanes({ lanes, from, to, width, height }) {
  const left = 20 + Math.max(...lanes.map(({ name }) => measureText(name, FONT_SIZE).width));
  const x = (time) => left + Math.max(0, (time - from) / (to - from)) * (width - left);
  const laneHeight = (height - AXIS_HEIGHT) / lanes.length;
  return (
    <svg {...{ width, height }} fontSize={FONT_SIZE} fill="#ccccdc" role="img" aria-label="States">
      {lanes.map(({ name, bars }, index) => (
        <g key={name} data-lane transform={`translate(0 ${index * laneHeight})`}>
          <text x={left - 12} y={laneHeight / 2 + 3} textAnchor="end">
            {name}
          </text>
          {bars.map(({ start, end, text, color }) => (
            <rect
              key={start}
              data-state={text}
              x={x(start)}
              width={x(end) - x(start)}
              height={laneHeight * 0.9}
              fill={color}
              opacity={0.7}
            />
          ))}
        </g>
      ))}
      <Axis {...{ from, to, x }} y={height - 6} />
    </svg>
  );
}

export function StateTimeline({ data, options, fieldConfig, timeRange, width, height }) {
  const [page, setPage] = useState(1);
  const frames = framesWithGaps(data.series, timeRange);
  if (!frames.length) return <Empty fieldConfig={fieldConfig} />;

  const [from, to] = [+timeRange.from, +timeRange.to];
  const { perPage } = options;
  const lanes = frames.slice((page - 1) * perPage, page * perPage).map((each) => toLane(each, to));
  const colours = new Map(lanes.flatMap(({ bars }) => bars.map((bar) => [bar.text, bar.color])));
  const items = [...colours].map(([label, color]) => ({ label, color, yAxis: 1 }));
  const legend = (
    <VizLayout.Legend placement="bottom">
      <VizLegend readonly placement="bottom" displayMode="list" items={items} />
    </VizLayout.Legend>
  );
  const numberOfPages = Math.ceil(frames.length / perPage);
  return (
    <>
      <VizLayout width={width} height={height - PAGER_HEIGHT} legend={legend}>
        {(width, height) => <Lanes {...{ lanes, from, to, width, height }} />}
      </VizLayout>
      <div style={{ display: "flex", justifyContent: "center", paddingTop: 8 }}>
        <Pagination currentPage={page} numberOfPages={numberOfPages} onNavigate={setPage} />
      </div>
    </>
  );
}
