// A chart of lines over an axis. Its marks stretch with the page, and its labels are plain text beside them.

import { h } from "./dom.js";

const SIZE = 1000;

/** Round steps from 0 to at least `most`. With a `base` of 1024 they are round in KiB, MiB and so on. */
export function ticksUpTo(most, base = 10) {
  const unit = base ** Math.floor(Math.log(most || 1) / Math.log(base));
  const rough = (most || 1) / unit / 4;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = unit * decade * [1, 2, 2.5, 5, 10].find((factor) => factor * decade >= rough);
  return Array.from({ length: Math.ceil((most || 1) / step) + 1 }, (_, index) => index * step);
}

/**
 * `lines` has points `[x, y]` by name; a missing y is a gap. Ticks and `flags` are `[value, text]`, and the
 * outer `yTicks` bound the chart. `dots` are `[x, y, tone]`.
 * `describe(index)` is shown for the point under the pointer.
 */
export function plot({ label, lines, yTicks, xTicks = [], flags = [], dots = [], describe, isSmall }) {
  const xs = Object.values(lines)[0].map(([x]) => x);
  const across = (x) => (xs.at(-1) === xs[0] ? 0.5 : (x - xs[0]) / (xs.at(-1) - xs[0]));
  const down = (y) => 1 - (y - yTicks[0][0]) / (yTicks.at(-1)[0] - yTicks[0][0]);
  const line = ([name, points]) => {
    const paths = runsOf(points).map((run) => run.map(([x, y]) => [SIZE * across(x), SIZE * down(y)]));
    const outline = paths.map((run) => `M${run.join("L")}h0`).join("");
    const area = paths.map((run) => `M${run[0][0]} ${SIZE}L${run.join("L")}V${SIZE}z`).join("");
    return h("g", { class: name }, h("path.area", { d: area }), h("path.stroke", { d: outline }));
  };
  const probe = (x, index) =>
    h(
      ".probe",
      { "--x": across(x), "--count": xs.length - 1 || 1, class: across(x) > 0.6 && "left" },
      h("span", describe(index)),
    );
  return h(
    ".plot",
    { class: isSmall && "small", role: "img", "aria-label": label },
    !isSmall && yTicks.map(([y, text]) => h(".y-tick", { "--y": down(y) }, h("span", text))),
    xTicks.map(([x, text]) => h(".x-tick", { "--x": across(x) }, text)),
    h(
      "svg",
      { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" },
      Object.entries(lines).map(line),
    ),
    flags.map(([x, text]) =>
      h(".flag", { "--x": across(x), class: across(x) > 0.6 && "left" }, text && h("span", text)),
    ),
    dots.map(([x, y, tone]) => h(".dot", { "--x": across(x), "--y": down(y), class: tone })),
    describe && xs.map(probe),
  );
}

function runsOf(points) {
  const runs = [[]];
  for (const point of points) {
    if (point[1] == null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}
