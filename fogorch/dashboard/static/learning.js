// Learning: the controller's rounds, and the model that each node uses.

import { h } from "./dom.js";
import { use } from "./feeds.js";
import { brief, counted, sum, time } from "./format.js";
import { empty, legend, matches, paged, panel, pill, search, silence, stat, table } from "./parts.js";
import { plot, ticksUpTo } from "./plot.js";
import { link } from "./session.js";

const MODELS = ["starting", "global", "zone"];

let wanted = "";

const loss = (value) => (value ? value.toPrecision(3) : "–");
const dropped = (counts) =>
  Object.entries(counts)
    .map(([reason, count]) => `; ${count} dropped (${reason})`)
    .join("");

export function learningView() {
  const feed = use("models", {}, 10);
  const controlled =
    (draw) =>
    ({ releases, trouble }) =>
      releases ? draw(releases) : empty(`There are no rounds to show: ${trouble}.`);
  const finder = search("Find a node", wanted, (text) => (wanted = text));
  return [
    h(".stats", stats(feed)),
    h(
      ".columns.halves",
      panel("Loss by round", feed, controlled(lossChart)),
      panel("Rounds", feed, controlled(rounds)),
    ),
    panel("Nodes", feed, learners, finder),
  ];
}

function stats(feed) {
  const controlled =
    (figures) =>
    ({ releases }) =>
      releases ? figures(releases) : ["–", "no controller answers"];
  const latest = ({ rounds: all }) =>
    all.length ? [all.at(-1).number, all.at(-1).phase] : ["–", "none has opened"];
  const taught = ({ learners: all }) => {
    const using = (model) => all.filter((each) => each.uses === model).length;
    return [all.length - using("starting"), `of ${all.length}, and ${using("global")} on the global one`];
  };
  return [
    stat(
      "Global model",
      feed,
      controlled((r) => [`v${r.current}`, `${r.pinned ? "pinned" : "in force"}, from ${r.controller}`]),
    ),
    stat("Last round", feed, controlled(latest)),
    stat("Nodes on a learned model", feed, taught),
    stat("Samples", feed, ({ learners: all }) => [
      sum(all.map((each) => each.samples)).toLocaleString(),
      "kept on their nodes",
    ]),
  ];
}

function lossChart({ rounds: all, versions }) {
  const judged = all.filter((round) => round.loss);
  if (!judged.length) return empty("No round has been judged yet.");
  const kept = new Set(versions.map((version) => version.round));
  const every = Math.ceil(judged.length / 10);
  const chart = plot({
    label: `Loss from ${loss(judged[0].loss)} to ${loss(judged.at(-1).loss)}`,
    lines: { mean: judged.map((round) => [round.number, round.loss]) },
    yTicks: ticksUpTo(Math.max(...judged.map((round) => round.loss))).map((y) => [y, brief(y)]),
    xTicks: judged.filter((_, index) => index % every === 0).map(({ number }) => [number, number]),
    dots: judged.map((round) => [round.number, round.loss, kept.has(round.number) ? "good" : "warn"]),
    describe: (index) => `Round ${judged[index].number} · loss ${loss(judged[index].loss)}`,
  });
  return [chart, legend(["good", "Became a version"], ["warn", "Did not"])];
}

function rounds({ rounds: all }) {
  const part = ({ zone, leader, nodes, samples }) =>
    h(
      "li",
      h("b", zone),
      leader
        ? ` led by ${leader}: ${counted(nodes, "node")}, ${counted(samples, "sample")}`
        : " has sent no update",
    );
  const row = (round) => {
    const outcome =
      round.phase === "closed" ? round.outcome + dropped(round.dropped) : pill(round.phase, "busy");
    return h(
      "tr",
      { key: round.number },
      h("td", h("b", round.number)),
      h("td.muted", time(round.opened_at, "day")),
      h("td.number", sum(round.zones.map((zone) => zone.nodes))),
      h("td.number", loss(round.loss)),
      h("td.remark", h("details", h("summary", outcome), h("ul", round.zones.map(part)))),
    );
  };
  const draw = (shown) => table(["Round", "Opened", "#Nodes", "#Loss", "Outcome"], shown.map(row));
  return all.length ? paged("rounds", all.toReversed(), 7, draw) : empty("No round has opened yet.");
}

function story(last) {
  const round = `${last.round}${last.alone ? " alone" : ""}`;
  return `${round}, led by ${last.leader}: ${last.outcome}${dropped(last.dropped)}`;
}

function learners({ learners: all, unreachable }) {
  const row = ({ node, zone, samples, uses, losses, global_version, is_leading, last_round: last, risk }) =>
    h(
      "tr",
      h("td", h("a", { href: link("fleet", { node }) }, node), " ", is_leading && pill("leading", "busy")),
      h("td", zone),
      h("td.number", samples.toLocaleString()),
      h("td", uses === "global" ? `global v${global_version}` : uses),
      MODELS.map((model) =>
        h("td.number", { class: model === uses ? "chosen" : "muted" }, loss(losses[model])),
      ),
      h("td.number", risk?.measured_s ? `${brief(100 * risk.observed, 2)}% / ${brief(100 * risk.promised)}%` : "–"),
      h("td.remark", last ? story(last) : "–"),
    );
  const headings = [
    "Node",
    "Zone",
    "#Samples",
    "Uses",
    ...MODELS.map((model) => `#Loss, ${model}`),
    "#Risk, observed / promised",
    "Last round",
  ];
  const found = all.filter((each) => matches(wanted, each.node, each.zone, each.uses));
  const ranked = found.toSorted((one, other) => other.samples - one.samples);
  return [paged("learners", ranked, 10, (shown) => table(headings, shown.map(row))), silence(unreachable)];
}
