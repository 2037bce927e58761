// What a service asked for, what is set aside for it, and what it uses.

import { useScale } from "./cluster.js";
import { h } from "./dom.js";
import { use } from "./feeds.js";
import { amount, duration, LABELS } from "./format.js";
import { choices, empty, legend, panel, silence, table } from "./parts.js";
import { axesOf, radar, radarText } from "./radar.js";

const chosen = new Map();

export function advicePanel(stack) {
  const [feed, scale] = [use("advice", { stack }, 15), useScale().data];
  const services = feed.data?.services ?? [];
  const shown = services.find((each) => each.service === chosen.get(stack)) ?? services[0];
  const names = services.map(({ service }) => [service, service]);
  const tools = choices("Service", names, shown?.service, (name) => chosen.set(stack, name));
  const body = ({ unreachable }) => [
    shown ? scale && comparison(scale, shown) : empty("The stack has no services."),
    silence(unreachable),
  ];
  return panel("Asked, estimated and used", feed, body, tools);
}

function comparison(scale, advice) {
  const { asked, reserved, mean, peak } = advice;
  const row = (axis) =>
    h(
      "tr",
      h("td", LABELS[axis]),
      [asked, reserved, mean, peak].map((part) => h("td.number", amount(axis, part[axis]))),
    );
  const key = legend(
    ["asked", "Asked"],
    ["estimated", "Estimated"],
    ["used", "Used, mean"],
    ["peak", "Used, peak"],
  );
  return h(
    ".comparison",
    h("figure", radar(scale, { asked, estimated: reserved, peak, used: mean }), key),
    h(
      "",
      table(["For one replica", "#Asked", "#Estimated", "#Mean", "#Peak"], axesOf(scale).map(row)),
      verdict(scale, advice),
      advice.notes.map((note) => h("p.footnote", `${advice.service}: ${note}.`)),
    ),
  );
}

function verdict(scale, { measured_s, radar: stated, proposed }) {
  if (!measured_s) return null;
  const [now, truer] = [stated, proposed].map((levels) => radarText(scale, levels));
  const basis = `Over ${duration(measured_s)} of samples, `;
  return h(
    "p.verdict",
    basis,
    now === truer ? "its chart is true." : ["a truer chart is ", h("code", truer)],
  );
}
