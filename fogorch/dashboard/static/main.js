// The frame around the views, and whether what they show is live.

import { anomaliesView } from "./anomalies.js";
import { deployView } from "./deploy.js";
import { h, patch } from "./dom.js";
import { expire, redraw, shownFeeds, start } from "./feeds.js";
import { fleetView } from "./fleet.js";
import { age } from "./format.js";
import { learningView } from "./learning.js";
import { acting, card, empty, notice, pill } from "./parts.js";
import { link, place, takeToken } from "./session.js";
import { stacksView } from "./stacks.js";

const VIEWS = new Map([
  ["fleet", ["Fleet", fleetView]],
  ["stacks", ["Stacks", stacksView]],
  ["anomalies", ["Anomalies", anomaliesView]],
  ["learning", ["Learning", learningView]],
  ["deploy", ["Deploy", deployView]],
]);

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const theme = () => localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light");

function draw() {
  const { view: wanted, params } = place();
  const current = VIEWS.has(wanted) ? wanted : "fleet";
  const [title, view] = VIEWS.get(current);
  const content = attempt(view, params);
  const locked = shownFeeds().find((feed) => feed.error?.status === 401);
  const outage = shownFeeds().find((feed) => feed.isCutOff);
  if (!document.title.startsWith(title)) scrollTo(0, 0);
  document.title = `${title} · fogorch`;
  document.documentElement.dataset.theme = theme();
  patch(document.getElementById("app"), [
    h(
      "header.top",
      h("span.brand", h("img", { src: "logo.svg", alt: "" }), "fogorch"),
      tabs(current),
      status(outage),
      lamp(),
    ),
    h(
      ".alert",
      { role: "alert" },
      outage && notice("warn", h("b", "Not up to date: "), outage.error.message),
    ),
    h("main", { key: current }, locked ? card("Locked", null, empty(locked.error.message)) : content),
  ]);
}

/** A page that froze on one odd report would go on saying that it is live. */
function attempt(view, params) {
  try {
    return view(params);
  } catch (error) {
    reportError(error);
    return notice("bad", `This view cannot be drawn, which is a bug in fogorch: ${error}`);
  }
}

function tabs(current) {
  const tab = ([name, [title]]) =>
    h("a", { href: link(name), "aria-current": name === current && "page" }, title);
  return h("nav", [...VIEWS].map(tab));
}

function status(outage) {
  const stale = shownFeeds().filter((feed) => feed.isStale && !feed.isRefused);
  const isLive = shownFeeds().some((feed) => feed.data);
  const oldest = Math.min(...stale.map((feed) => feed.at));
  if (stale.length) return h(".status", pill(`Stale for ${age(oldest)}`, "warn"));
  return h(".status", outage ? pill("No answer", "bad") : isLive && pill("Live", "good"));
}

function lamp() {
  const other = theme() === "dark" ? "light" : "dark";
  const label = `Use the ${other} theme`;
  const icon = h(
    "svg",
    { viewBox: "-9 -9 18 18" },
    h("circle", { r: 7.5 }),
    h("path", { d: "M0-7.5a7.5 7.5 0 0 1 0 15z" }),
  );
  return h(
    "button.lamp",
    { "aria-label": label, title: label, onclick: acting(() => localStorage.setItem("theme", other)) },
    icon,
  );
}

addEventListener("hashchange", () => {
  if (takeToken()) expire();
  redraw();
});
takeToken();
start(draw);
