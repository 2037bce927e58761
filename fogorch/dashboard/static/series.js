// What a host or a container has used over time.

import { h } from "./dom.js";
import { amount, LABELS, time } from "./format.js";
import { empty } from "./parts.js";
import { plot, ticksUpTo } from "./plot.js";

const STEPS_S = [1, 5, 15, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86400, 2 * 86400];
const TOO_SHORT = "There is no history yet.";

const isKnown = (series, metric) => series.some((point) => point.mean[metric] != null);

/** `flags` are `[time, text]`. */
export function seriesChart(series, metric, flags = [], isSmall = false) {
  if (series.length < 2 || !isKnown(series, metric)) return empty(TOO_SHORT);
  const [start, end] = [series[0].time, series.at(-1).time];
  const line = (part) => series.map((point) => [point.time, point[part][metric]]);
  const most = Math.max(...series.map((point) => point.peak[metric] ?? point.mean[metric] ?? 0));
  const describe = (index) => {
    const { time: at, mean, peak } = series[index];
    return `${time(at)} · mean ${amount(metric, mean[metric])} · peak ${amount(metric, peak[metric])}`;
  };
  return plot({
    label: `${LABELS[metric]} from ${time(start)} to ${time(end)}, at most ${amount(metric, most)}`,
    lines: { peak: line("peak"), mean: line("mean") },
    yTicks: ticksUpTo(most, metric === "cpu" ? 10 : 1024).map((y) => [y, y ? amount(metric, y) : "0"]),
    xTicks: isSmall ? [] : timeTicks(start, end),
    flags: flags.filter(([at]) => at >= start).map(([at, text]) => [Math.min(at, end), isSmall ? "" : text]),
    describe: !isSmall && describe,
    isSmall,
  });
}

/** A small chart of each of the metrics that is known, with its latest value. */
export function sparks(series, metrics, flags) {
  const spark = (metric) => {
    const latest = h("small", amount(metric, series.at(-1).mean[metric]));
    return h(
      ".spark",
      h(".line", h("span", LABELS[metric]), latest),
      seriesChart(series, metric, flags, true),
    );
  };
  const known = series.length > 1 ? metrics.filter((metric) => isKnown(series, metric)) : [];
  return known.length ? h(".sparks", known.map(spark)) : empty(TOO_SHORT);
}

function timeTicks(start, end) {
  const step = STEPS_S.find((each) => (end - start) / each < 7) ?? end - start;
  const style = step < 60 ? "second" : end - start > 86400 ? "day" : "minute";
  const first = Math.ceil(start / step) * step;
  const times = Array.from(
    { length: Math.floor((end - first) / step) + 1 },
    (_, index) => first + index * step,
  );
  return times.map((at) => [at, time(at, style)]);
}
