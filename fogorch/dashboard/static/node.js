// One node: its load, taints and labels, its last hour, and its tasks.

import { amountOf, RESOURCES, shareOf, slotName, slotOf, stateOf } from "./cluster.js";
import { h } from "./dom.js";
import { use } from "./feeds.js";
import { amount, LABELS } from "./format.js";
import { empty, entry, meter, paged, panel, pill } from "./parts.js";
import { sparks } from "./series.js";
import { link } from "./session.js";

export function nodePanels(name, nodes, tasks) {
  const details = ({ rows }) => {
    const node = rows.find((each) => each.name === name);
    return node ? facts(node) : empty("No zone that answers has this node.");
  };
  const history = use("series", { node: name, over_s: 3600 }, 30);
  return [
    panel(name, nodes, details, h("a", { href: link("fleet") }, "Close")),
    panel("Last hour", history, ({ usage }) => sparks(usage.series, ["cpu", "memory"])),
    panel("Its tasks", tasks, ({ rows }) =>
      taskList(
        name,
        rows.filter((task) => task.node === name),
      ),
    ),
  ];
}

function facts(node) {
  const gauge = (resource) => {
    const [used, capacity] = ["used", "capacity"].map((part) =>
      amount(resource, amountOf(node, part, resource)),
    );
    return h(
      ".gauge",
      h(".line", h("span", LABELS[resource]), h("small", `${used} of ${capacity}`)),
      meter(shareOf(node, "used", resource), shareOf(node, "reserved", resource)),
    );
  };
  const tags = (texts) =>
    texts.length > 0 &&
    h(
      ".tags",
      texts.map((text) => h("code", text)),
    );
  const rows = [
    ["Zone", node.zone],
    ["Address", node.address],
    ["Runtime", [node.runtime, node.arch, node.signer && "signer"].filter(Boolean).join(", ")],
    ["Labels", tags(Object.entries(node.labels).map((pair) => pair.join("=")))],
    ["Accelerators", tags(node.accelerators.map((each) => `${each.type} ${each.name}`))],
  ];
  return [
    h(
      ".tags",
      pill(stateOf(node)),
      node.taints.map((taint) => pill(`${taint.name}: ${taint.effect}`, "taint")),
    ),
    RESOURCES.map(gauge),
    h("p.footnote", "The tick on a bar marks what is reserved."),
    h(
      "dl",
      rows.filter(([, value]) => value).map(([term, value]) => [h("dt", term), h("dd", value)]),
    ),
  ];
}

function taskList(name, rows) {
  const line = (task) =>
    entry(
      link("stacks", slotOf(task)),
      false,
      h(".line", h("span", `${task.stack}/${slotName(task)}`), pill(stateOf(task))),
    );
  return rows.length
    ? paged(`node ${name}`, rows, 8, (shown) => h(".list", shown.map(line)))
    : empty("It runs none.");
}
