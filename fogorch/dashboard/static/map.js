// The map: tiers from the cloud down, zones within them, and one cell for each node.

import { groupBy, RESOURCES, shareOf } from "./cluster.js";
import { h } from "./dom.js";
import { age, counted, LABELS, percent, shortened, sum } from "./format.js";
import { choices, legend, matches, panel, pill, search, silence } from "./parts.js";
import { link } from "./session.js";

const TIERS = ["cloud", "fog", "edge"];
const MEASURES = [
  ["busiest", "Busiest"],
  ...RESOURCES.map((name) => [name, LABELS[name]]),
  ["reserved", "Reserved"],
];
const SHADES = [0.15, 0.3, 0.45, 0.6, 0.9];
const [NAMED_RADIUS, NUMBERED_RADIUS, PLAIN_RADIUS] = [41, 21, 14];

const byName = new Intl.Collator("en", { numeric: true }).compare;

let measure = "busiest";
let wanted = "";

export function mapPanel(nodes, tasks, chosen) {
  const tools = [
    search("Find a node, label or stack", wanted, (text) => (wanted = text)),
    choices("Shade by", MEASURES, measure, (name) => (measure = name)),
  ];
  const body = ({ rows, unreachable }) => {
    const hosted = groupBy(wanted ? (tasks.data?.rows ?? []) : [], (task) => task.node);
    const isWanted = (node) =>
      matches(
        wanted,
        wordsOf(node),
        (hosted.get(node.name) ?? []).map((task) => task.stack),
      );
    const zones = [...groupBy(rows, (node) => node.zone)].sort(([one], [other]) => byName(one, other));
    const byTier = groupBy(zones, ([, members]) => tierOf(members));
    const band = (tier) =>
      h(
        ".tier",
        { key: tier },
        h("h3", tier),
        h(
          ".zones",
          byTier.get(tier).map(([name, members]) => zone(name, members)),
        ),
      );
    const zone = (name, members) =>
      h(
        ".zone",
        { key: name },
        heading(name, members),
        comb(members, radiusFor(members, rows), chosen, isWanted),
      );
    return [TIERS.filter((tier) => byTier.has(tier)).map(band), key(), silence(unreachable)];
  };
  return panel("Map", nodes, body, tools);
}

function wordsOf(node) {
  const labels = Object.entries(node.labels).map((pair) => pair.join("="));
  return [node.name, node.zone, node.state, ...labels, ...node.taints.map((taint) => `taint:${taint.name}`)];
}

/** That of most of its nodes. */
function tierOf(members) {
  const counts = TIERS.map((tier) => members.filter((node) => (node.labels.tier ?? "edge") === tier).length);
  return TIERS[counts.indexOf(Math.max(...counts))];
}

function heading(name, members) {
  const size = `${counted(members.length, "node")}, ${counted(sum(members.map((node) => node.tasks)), "task")}`;
  const { seenAt } = members[0];
  return h(".line", h("b", name), seenAt ? pill(`silent for ${age(seenAt)}`, "warn") : h("small", size));
}

function radiusFor(members, fleet) {
  if (fleet.length <= 60 && members.length <= 30) return NAMED_RADIUS;
  return fleet.length <= 400 ? NUMBERED_RADIUS : PLAIN_RADIUS;
}

function comb(members, radius, chosen, isWanted) {
  const [stepX, stepY] = [Math.sqrt(3) * radius + 3, 1.5 * radius + 2.6];
  const rows = Math.max(
    Math.round(Math.sqrt(members.length / 2.4)),
    Math.ceil((members.length * stepX) / 760),
  );
  const columns = Math.ceil(members.length / rows);
  const [width, height] = [stepX * (columns + (rows > 1) / 2) + 4, stepY * (rows - 1) + 2 * radius + 6];
  const sorted = members.toSorted((one, other) => byName(one.name, other.name));
  const cells = sorted.map((node, index) => {
    const row = Math.floor(index / columns);
    const [x, y] = [2 + stepX * ((index % columns) + 0.5 + (row % 2) / 2), 3 + radius + stepY * row];
    const props = {
      key: node.name,
      href: link("fleet", { node: node.name !== chosen ? node.name : null }),
      transform: `translate(${x} ${y})`,
      class: [shadeOf(node), !isWanted(node) && "faded", node.seenAt && "stale"].filter(Boolean).join(" "),
      "aria-current": node.name === chosen && "true",
    };
    return h("a.cell", props, cell(node, radius));
  });
  return h("svg.comb", { viewBox: `0 0 ${width} ${height}`, width }, cells);
}

function cell(node, radius) {
  const x = (Math.sqrt(3) / 2) * radius;
  const outline = `M0 ${-radius}l${x} ${radius / 2}v${radius}L0 ${radius}l${-x} ${-radius / 2}v${-radius}z`;
  const [isAlive, load] = [node.state === "alive", percent(loadOf(node))];
  const taints = node.taints.map((taint) => `, tainted by ${taint.name}`).join("");
  return [
    h("title", `${node.name}: ${isAlive ? load : node.state}, ${counted(node.tasks, "task")}${taints}`),
    h("path", { d: outline }),
    radius === NAMED_RADIUS
      ? [h("text.name", { y: -4 }, nameOf(node)), h("text.load", { y: 14 }, isAlive ? load : node.state)]
      : (!isAlive || radius === NUMBERED_RADIUS) &&
        h("text", { y: 4 }, isAlive ? load.replace("%", "") : "×"),
    taints && h("circle.taint", { cy: -0.63 * radius, r: Math.max(3.5, radius / 8) }),
  ];
}

/** Long names tend to differ at their ends. */
const nameOf = ({ name }) => (name.length > 11 ? shortened(name, 6) + name.slice(-4) : name);

function loadOf(node) {
  if (RESOURCES.includes(measure)) return shareOf(node, "used", measure);
  const part = measure === "reserved" ? "reserved" : "used";
  return node[part] && Math.max(...RESOURCES.map((resource) => shareOf(node, part, resource)));
}

function shadeOf(node) {
  if (node.state !== "alive") return `absent ${node.state}`;
  const load = loadOf(node);
  return load == null ? "unheard" : `shade-${SHADES.filter((from) => load >= from).length}`;
}

function key() {
  const shades = [0, ...SHADES].map((from, index) => [
    `shade-${index}`,
    `${percent(from)}${index ? "+" : ""}`,
  ]);
  return legend(...shades, ["taint", "Tainted"], ["absent", "Not answering"]);
}
