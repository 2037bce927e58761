// The bids behind one slot: each score in its terms, and the refusals by reason.

import { groupBy, slotOf } from "./cluster.js";
import { h } from "./dom.js";
import { use } from "./feeds.js";
import { counted, sum } from "./format.js";
import { legend, paged, panel, pill } from "./parts.js";
import { link } from "./session.js";

const TERMS = ["room", "idle", "balance", "image", "spread", "near", "tier"];

export function bidsPanel(slot, tasks) {
  const feed = use("bids", slotOf(slot), 20);
  const services = new Set(tasks.filter((task) => task.group === slot.group).map((task) => task.service));
  return panel(
    `Bids for ${[...services].join("+") || slot.group}/${slot.replica}`,
    feed,
    ({ summary, node, bids }) => {
      const scored = bids
        .filter((bid) => bid.scores.length)
        .map((bid) => ({ node: bid.node, ...bid.scores[0] }));
      const refused = groupBy(
        bids.filter((bid) => !bid.scores.length),
        (bid) => bid.refusal.reason,
      );
      return [
        h("p.summary", summary),
        scored.length > 0 && scores(scored, node, feed.path),
        [...refused].map(refusal),
      ];
    },
  );
}

function scores(bids, winner, id) {
  const present = new Set(bids.flatMap((bid) => Object.keys(bid.terms)));
  const terms = [...new Set([...TERMS, ...present])];
  const colour = (term) => `term-${terms.indexOf(term) % TERMS.length}`;
  const reach = (sign) =>
    Math.max(...bids.map((bid) => sum(Object.values(bid.terms).map((v) => Math.max(0, sign * v)))));
  const [below, above] = [reach(-1), reach(1)];
  const side = (bid, sign, room) => {
    const parts = terms.filter((term) => sign * bid.terms[term] > 0);
    const part = (term) =>
      h("i", {
        class: colour(term),
        "--share": (sign * bid.terms[term]) / room,
        title: `${term} ${bid.terms[term]}`,
      });
    return (
      room > 0 &&
      h(".terms", { class: sign < 0 && "below", "--share": room / (below + above) }, parts.map(part))
    );
  };
  const row = (bid) =>
    h(
      ".bid",
      { class: bid.node === winner && "won" },
      h("a.quiet", { href: link("fleet", { node: bid.node }) }, bid.node),
      h(
        ".score",
        { role: "img", "aria-label": Object.entries(bid.terms).flat().join(" ") },
        side(bid, -1, below),
        side(bid, 1, above),
      ),
      h("span.number", sum(Object.values(bid.terms)).toFixed(3)),
      h(
        "span",
        bid.node === winner ? pill("won", "good") : bid.taints.length > 0 && pill("tainted", "taint"),
      ),
    );
  return [
    paged(id, bids, 10, (shown) => shown.map(row)),
    legend(...terms.filter((term) => present.has(term)).map((term) => [colour(term), term])),
    bids.some((bid) => bid.taints.length) &&
      h("p.footnote", "A tainted node ranks behind the others, whatever its score."),
  ];
}

function refusal([reason, bids]) {
  const line = (bid) => h("li", h("b", bid.node), " ", bid.refusal.detail);
  return h(
    "details",
    { key: reason },
    h("summary", `${counted(bids.length, "node")} ${reason}`),
    h("ul", bids.map(line)),
  );
}
