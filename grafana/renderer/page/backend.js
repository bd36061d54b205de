// Stands in for Grafana's Go back end: it picks the step, fills in the macros, asks Prometheus,
// and turns the answer into data frames.
import { rangeUtil } from "@grafana/data";
import { from } from "rxjs";

const DEFAULT_MIN_STEP = "15s";
const DEFAULT_POINTS = 1500;
const MOST_POINTS = 11_000;

/** The PromQL requests of one refresh. A panel asks again while the page lays itself out. */
export const queryLog = new Map();

function timing(query, start, end) {
  const minStep = rangeUtil.intervalToMs(query.interval || DEFAULT_MIN_STEP);
  const wanted = (end - start) / (query.maxDataPoints || DEFAULT_POINTS);
  const step = Math.max(
    wanted < minStep ? minStep : rangeUtil.roundInterval(wanted),
    rangeUtil.roundInterval((end - start) / MOST_POINTS),
  );
  return { step, rateInterval: Math.max(query.intervalMs + minStep, 4 * minStep) };
}

function fillMacros(expr, range, { step, rateInterval }) {
  const seconds = (ms) => Math.round(ms / 1000);
  const macros = {
    interval: `${seconds(step)}s`,
    interval_ms: step,
    range: `${seconds(range)}s`,
    range_s: seconds(range),
    rate_interval: `${seconds(rateInterval)}s`,
  };
  return expr.replace(/\$__(\w+)/g, (whole, name) => macros[name] ?? whole);
}

function toFrame({ metric, values, value }, query, resultType, step) {
  const samples = values ?? [value];
  const name = query.legendFormat?.replace(/\{\{\s*(.+?)\s*\}\}/g, (_, key) => metric[key] ?? "");
  return {
    schema: {
      refId: query.refId,
      meta: {
        type: values ? "timeseries-multi" : "numeric-multi",
        typeVersion: [0, 1],
        custom: { resultType },
      },
      fields: [
        { name: "Time", type: "time", config: { interval: step } },
        {
          name: metric.__name__ ?? "Value",
          type: "number",
          labels: metric,
          config: { displayNameFromDS: name },
        },
      ],
    },
    data: {
      values: [
        samples.map(([time]) => Math.round(time * 1000)),
        samples.map(([, text]) => Number(text.replace("Inf", "Infinity"))),
      ],
    },
  };
}

async function runQuery(query, start, end) {
  const { step, rateInterval } = timing(query, start, end);
  const expr = fillMacros(query.expr, end - start, { step, rateInterval });
  const align = (time) => (Math.floor(time / step) * step) / 1000;
  const [path, params] = query.instant
    ? ["query", { query: expr, time: end / 1000 }]
    : ["query_range", { query: expr, start: align(start), end: align(end), step: step / 1000 }];
  const body = new URLSearchParams(params);
  const { data, error } = await (await fetch(`/api/v1/${path}`, { method: "POST", body })).json();
  queryLog.set(`${path} ${expr}`, { path, params });
  if (error) return { status: 400, error };
  const frames = data.result.map((series) => toFrame(series, query, data.resultType, step));
  const empty = { schema: { refId: query.refId, meta: {}, fields: [] }, data: { values: [] } };
  return { status: 200, frames: frames.length || query.exemplar ? frames : [empty] };
}

async function answer({ url, data, params }) {
  if (url.startsWith("/api/ds/query")) {
    const results = data.queries.map(async (query) => [
      query.refId,
      await runQuery(query, Number(data.from), Number(data.to)),
    ]);
    return { status: 200, data: { results: Object.fromEntries(await Promise.all(results)) } };
  }
  const [, resource] = url.split("/resources");
  const response = await fetch(`${resource}?${new URLSearchParams(data ?? params)}`);
  return { status: response.status, data: await response.json() };
}

export const backendSrv = { fetch: (request) => from(answer(request)) };
