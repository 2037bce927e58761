// The pieces that views are made of.

import { groupBy, stateOf, toneOf } from "./cluster.js";
import { h } from "./dom.js";
import { redraw } from "./feeds.js";
import { age, counted, percent } from "./format.js";

const NAMES_SHOWN = 5;
const pages = new Map();

/** Wraps a handler that changes what is shown. */
export const acting = (handler) => (event) => {
  handler(event);
  redraw();
};

export const empty = (text) => h("p.empty", text);
export const pill = (text, tone = toneOf(text)) => h("span.pill", { class: tone }, text);
export const tally = (state, count) => pill(`${count.toLocaleString()} ${state}`, toneOf(state));
export const notice = (tone, ...text) => h("p.notice", { class: tone }, ...text);
export const legend = (...keys) =>
  h(
    ".legend",
    keys.map(([kind, text]) => h("span", h("i", { class: kind }), text)),
  );

export function failure(error) {
  const isRefusal = error.status === 403;
  return notice(
    isRefusal ? "busy" : "bad",
    isRefusal && "Your credentials do not allow this: ",
    error.message,
  );
}

export function card(title, tools, ...body) {
  return h("section.card", { key: title, "aria-label": title }, h("header", h("h2", title), tools), ...body);
}

/** A card that shows one feed: its data, how old that is, or why there is none. */
export function panel(title, feed, body, tools) {
  const badge = feed.isStale && pill(`stale for ${age(feed.at)}`, "warn");
  const content = feed.data
    ? h(".body", { class: feed.isStale && "stale" }, body(feed.data))
    : feed.error
      ? failure(feed.error)
      : empty("Asking the cluster…");
  const cause = feed.data && feed.isRefused && failure(feed.error);
  return card(title, [badge, feed.data && tools], cause, content);
}

export function silence(names) {
  const more = names.length > NAMES_SHOWN ? ` and ${names.length - NAMES_SHOWN} more` : "";
  return (
    names.length > 0 && h("p.footnote", `No answer from ${names.slice(0, NAMES_SHOWN).join(", ")}${more}.`)
  );
}

/** `figures` gives the value, a remark and perhaps a picture. */
export function stat(label, feed, figures) {
  const [value, remark, picture] = feed.data ? figures(feed.data) : ["–", feed.error && "not available"];
  const props = { class: feed.isStale && "stale", role: "group", "aria-label": label };
  return h(".card.stat", props, h("h2", label), h("p", h("b", value), h("span", remark)), picture);
}

export function meter(used, reserved) {
  const tone = used >= 0.9 ? "bad" : used >= 0.6 ? "warn" : "busy";
  const part = (kind, share) => share != null && h("i", { class: kind, "--share": Math.min(share, 1) });
  const title = `${percent(used)} used, ${percent(reserved)} reserved`;
  return h(".meter", { title }, part(`used ${tone}`, used), part("reserved", reserved));
}

/** One stretch for each state among the rows. */
export function health(rows) {
  const stretches = [...groupBy(rows, stateOf)].map(([state, found]) =>
    h("i", { class: toneOf(state), "--share": found.length, title: `${found.length} ${state}` }),
  );
  return h(".health", stretches);
}

export function choices(label, options, chosen, choose) {
  const buttons = options.map(([value, text]) =>
    h(
      "button",
      { type: "button", "aria-pressed": String(value === chosen), onclick: acting(() => choose(value)) },
      text,
    ),
  );
  return h(".choices", { role: "group", "aria-label": label }, buttons);
}

export function search(label, value, change) {
  const oninput = acting((event) => change(event.target.value));
  return h("input", { type: "search", "aria-label": label, placeholder: label, value, oninput });
}

export function matches(wanted, ...texts) {
  const all = texts.flat().join(" ").toLowerCase();
  return wanted
    .toLowerCase()
    .split(" ")
    .every((word) => all.includes(word));
}

/** A heading that starts with "#" is that of a column of figures. */
export function table(headings, rows) {
  const cells = headings.map((text) =>
    h("th", { class: text[0] === "#" && "number" }, text.replace("#", "")),
  );
  return h(".scroll", h("table", h("thead", h("tr", cells)), h("tbody", rows)));
}

/** Draws `size` of the items at a time. The page is remembered under `id`. */
export function paged(id, items, size, draw) {
  const last = Math.max(0, Math.ceil(items.length / size) - 1);
  const page = Math.min(pages.get(id) ?? 0, last);
  const shown = items.slice(page * size, (page + 1) * size);
  const turn = (text, to) =>
    h(
      "button",
      { type: "button", disabled: to < 0 || to > last, onclick: acting(() => pages.set(id, to)) },
      text,
    );
  const range = `${page * size + 1}–${page * size + shown.length} of ${counted(items.length, "row")}`;
  return [
    draw(shown),
    last > 0 && h(".pager", h("span", range), turn("Previous", page - 1), turn("Next", page + 1)),
  ];
}

/** One line of a list, which leads somewhere. */
export function entry(href, isCurrent, ...content) {
  return h("a.entry", { key: href, href, "aria-current": isCurrent && "true" }, ...content);
}
