// Anomalies, each on the series of its own container or host.

import { useEvents } from "./cluster.js";
import { h } from "./dom.js";
import { use } from "./feeds.js";
import { amount, LABELS, time } from "./format.js";
import { choices, empty, entry, legend, paged, panel, pill, silence, table } from "./parts.js";
import { seriesChart, sparks } from "./series.js";
import { link } from "./session.js";

const SPANS = [
  [0, "Fit"],
  [3600, "1 h"],
  [6 * 3600, "6 h"],
  [86400, "1 d"],
  [7 * 86400, "7 d"],
];

let spanS = 0;

const subjectOf = ({ stack, anomaly }) =>
  anomaly.service ? `${stack}/${anomaly.service}/${anomaly.replica}` : anomaly.node;
const labelOf = (metric) => LABELS[metric] ?? metric;
const headline = ({ anomaly }) =>
  `${labelOf(anomaly.kind)} ${anomaly.deviations[anomaly.kind] > 0 ? "rose" : "fell"}`;

export function anomaliesView({ node, number }) {
  const feed = useEvents();
  const all = feed.data?.anomalies ?? [];
  const chosen = all.find((event) => event.node === node && String(event.number) === number) ?? all[0];
  const line = (event) =>
    entry(
      link("anomalies", { node: event.node, number: event.number }),
      event === chosen,
      h(".line", h("b", subjectOf(event)), h("small", time(event.time, "day"))),
      h("small", `${headline(event)} on ${event.node}`),
    );
  const list = ({ unreachable }) => [
    all.length
      ? paged("anomalies", all, 12, (shown) => h(".list", shown.map(line)))
      : empty("No node has reported one."),
    silence(unreachable),
  ];
  return h(
    ".columns.side-left",
    panel("Anomalies", feed, list),
    h(".column", chosen && details(chosen, all, feed)),
  );
}

function details(event, all, events) {
  const { node, stack, anomaly } = event;
  const subject = { node, stack, service: anomaly.service, replica: anomaly.replica };
  const feed = use("series", { ...subject, over_s: spanS, around: event.time }, 15);
  const flags = all
    .filter((other) => other.node === node && subjectOf(other) === subjectOf(event))
    .map((other) => [other.time, other === event ? `${headline(event)} at ${time(event.time)}` : ""]);
  const chart = ({ usage }) => [
    seriesChart(usage.series, anomaly.kind, flags),
    legend(["mean", "Mean"], ["mean-peak", "Peak"], ["flagged", "Anomaly"]),
  ];
  const others = Object.keys(LABELS).filter((metric) => metric !== anomaly.kind);
  return [
    h(
      ".line.title",
      h("h1", subjectOf(event)),
      h(".tags", pill(headline(event), "bad"), h("a", { href: link("fleet", { node }) }, `on ${node}`)),
    ),
    panel(
      labelOf(anomaly.kind),
      feed,
      chart,
      choices("Span", SPANS, spanS, (seconds) => (spanS = seconds)),
    ),
    h(
      ".columns.halves",
      panel("Distance from the usual", events, () => [h("p.summary", event.message), deviations(anomaly)]),
      feed.data && panel("Its other metrics", feed, ({ usage }) => sparks(usage.series, others, flags)),
    ),
  ];
}

function deviations({ kind, usage, deviations: distances }) {
  const ranked = Object.entries(distances).sort(([, one], [, other]) => Math.abs(other) - Math.abs(one));
  const row = ([metric, distance]) => {
    const bar = h("i.used", {
      class: metric === kind ? "bad" : "busy",
      "--share": Math.abs(distance / (ranked[0][1] || 1)),
    });
    return h(
      "tr",
      h("td", labelOf(metric)),
      h("td.number", amount(metric, usage[metric])),
      h("td.wide", h(".meter", bar)),
      h("td.number", `${distance > 0 ? "+" : ""}${distance ?? "?"} σ`),
    );
  };
  return table(["Metric", "#Then", "", "#Distance"], ranked.map(row));
}
