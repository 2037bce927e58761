// The fleet: its totals, its map, and beside that one node or what needs attention.

import { amountOf, groupBy, isSound, stateOf, useEvents, useNodes, useTasks } from "./cluster.js";
import { h } from "./dom.js";
import { amount, counted, LABELS, percent, sum, time } from "./format.js";
import { mapPanel } from "./map.js";
import { nodePanels } from "./node.js";
import { empty, entry, health, meter, paged, panel, pill, silence, stat, tally } from "./parts.js";
import { link } from "./session.js";

export function fleetView({ node }) {
  const [nodes, tasks] = [useNodes(), useTasks()];
  const side = node ? nodePanels(node, nodes, tasks) : [attentionPanel(nodes, tasks), eventsPanel()];
  return [
    h(".stats", nodesStat(nodes), tasksStat(tasks), loadStat(nodes, "cpu"), loadStat(nodes, "memory")),
    h(".columns.side-right", mapPanel(nodes, tasks, node), h(".column.side", side)),
  ];
}

function nodesStat(nodes) {
  return stat("Nodes", nodes, ({ rows }) => {
    const zones = counted(groupBy(rows, (node) => node.zone).size, "zone");
    return [rows.filter(isSound).length, `of ${rows.length} alive, in ${zones}`, health(rows)];
  });
}

function tasksStat(tasks) {
  return stat("Tasks", tasks, ({ rows }) => {
    const stacks = counted(groupBy(rows, (task) => task.stack).size, "stack");
    const remark = `of ${rows.length.toLocaleString()} running or done, in ${stacks}`;
    return [rows.filter(isSound).length.toLocaleString(), remark, health(rows)];
  });
}

function loadStat(nodes, resource) {
  return stat(LABELS[resource], nodes, ({ rows }) => {
    const heard = rows.filter((node) => node.used && !node.seenAt);
    const total = (part) => sum(heard.map((node) => amountOf(node, part, resource)));
    const [used, reserved] = ["used", "reserved"].map(
      (part) => total(part) / (total("capacity") || Infinity),
    );
    const remark = `of ${amount(resource, total("capacity"))}, ${percent(reserved)} reserved`;
    return heard.length ? [percent(used), remark, meter(used, reserved)] : ["–", "no load is known yet"];
  });
}

function attentionPanel(nodes, tasks) {
  const line = (href, name, badge, detail) =>
    entry(href, false, h(".line", h("b", name), badge), h("small", detail));
  const nodeLine = (node, badge, detail) =>
    line(link("fleet", { node: node.name }), node.name, badge, detail);
  return panel("Needs attention", nodes.data ? nodes : tasks, () => {
    const heard = (nodes.data?.rows ?? []).filter((node) => !node.seenAt);
    const troubled = (tasks.data?.rows ?? []).filter((task) => !isSound(task) && !task.seenAt);
    const zones = (nodes.data?.unreachable ?? []).map((zone) =>
      line(link("fleet"), zone, pill("silent", "bad"), "It does not answer"),
    );
    const absent = heard
      .filter((node) => !isSound(node))
      .map((node) => nodeLine(node, pill(node.state), `Zone ${node.zone}`));
    const services = [
      ...groupBy(troubled, (task) => `${task.stack}/${task.service} ${stateOf(task)}`).values(),
    ].map(([task, ...others]) =>
      line(
        link("stacks", { stack: task.stack }),
        `${task.stack}/${task.service}`,
        tally(task.state, 1 + others.length),
        task.detail,
      ),
    );
    const tainted = heard
      .filter((node) => isSound(node) && node.taints.length)
      .map((node) =>
        nodeLine(node, pill("tainted", "taint"), node.taints.map((t) => `${t.name}: ${t.effect}`).join(", ")),
      );
    const lines = [...zones, ...absent, ...services, ...tainted];
    if (lines.length) return paged("attention", lines, 6, (shown) => h(".list", shown));
    return empty(
      nodes.data && tasks.data ? "Nothing does." : `Nothing among the ${nodes.data ? "nodes" : "tasks"}.`,
    );
  });
}

function eventsPanel() {
  const line = (event) =>
    h(
      "li",
      h("time", time(event.time)),
      h("div", h("b", event.kind), h("span.muted", ` on ${event.node}`), h("p", event.message)),
    );
  return panel("Events", useEvents(), ({ events, unreachable }) => [
    events.length ? h("ol.events", { tabindex: 0 }, events.map(line)) : empty("Nothing has happened yet."),
    silence(unreachable),
  ]);
}
