// The radar chart. `scale` comes from the server, and says what the levels stand for.

import { h } from "./dom.js";
import { amount, clamp, LABELS } from "./format.js";
import { acting } from "./parts.js";

// Level 0 lies off the centre, so that the five handles never cover each other.
const [HUB, RIM] = [16, 104];
const NOTCH = 0.5;
const KEYS = {
  ArrowUp: NOTCH,
  ArrowRight: NOTCH,
  ArrowDown: -NOTCH,
  ArrowLeft: -NOTCH,
  PageUp: 1,
  PageDown: -1,
  Home: -Infinity,
  End: Infinity,
};

export const axesOf = (scale) => Object.keys(scale.level_0);
export const amountAt = (scale, axis, level) => scale.level_0[axis] * scale.step ** level;

function levelOf(scale, axis, value) {
  return clamp(Math.log(value / scale.level_0[axis]) / Math.log(scale.step), 0, scale.top);
}

function direction(scale, axis) {
  const angle = (2 * Math.PI * axesOf(scale).indexOf(axis)) / axesOf(scale).length;
  return [Math.sin(angle), -Math.cos(angle)];
}

function pointAt(scale, axis, level) {
  return direction(scale, axis).map((part) => part * (HUB + ((RIM - HUB) * level) / scale.top));
}

function chart(scale, props, ...layers) {
  const axes = axesOf(scale);
  const levels = Array.from({ length: scale.top + 1 }, (_, index) => scale.top - index);
  const ring = (level) =>
    h("polygon.ring", { points: axes.map((axis) => pointAt(scale, axis, level)).join(" ") });
  const spoke = (axis) => {
    const [x, y] = pointAt(scale, axis, scale.top + 0.75);
    const anchor = Math.abs(x) < 80 ? "middle" : x > 0 ? "start" : "end";
    return [
      h("path.spoke", { d: `M${pointAt(scale, axis, 0)}L${pointAt(scale, axis, scale.top)}` }),
      h("text.axis", { x, y: y + (y > 0 ? 10 : 2), "text-anchor": anchor }, LABELS[axis]),
    ];
  };
  const mark = (level) =>
    h(
      "text.level",
      { x: 0, y: 3 - pointAt(scale, axes[0], level)[1] * Math.cos(Math.PI / axes.length) },
      level,
    );
  return h(
    "svg.radar",
    { viewBox: "-165 -132 330 246", ...props },
    levels.map(ring),
    axes.map(spoke),
    levels.slice(0, -1).map(mark),
    layers,
  );
}

/** `shapes` has amounts by axis, under the name of each shape. An axis that is not known gets no corner. */
export function radar(scale, shapes) {
  const shape = ([name, amounts]) => {
    const known = axesOf(scale).filter((axis) => amounts[axis] != null);
    const points = known.map((axis) => pointAt(scale, axis, levelOf(scale, axis, amounts[axis])));
    const corners = points.map(([cx, cy]) => h("circle", { cx, cy, r: 2.5 }));
    return (
      known.length > 0 && h("g.shape", { class: name }, h("polygon", { points: points.join(" ") }), corners)
    );
  };
  return chart(
    scale,
    { role: "img", "aria-label": "Radar chart of the table beside it" },
    Object.entries(shapes).map(shape),
  );
}

/** Each corner is a slider, for a pointer or the keys. An axis that `levels` leaves out has a hollow one. */
export function radarInput(scale, levels, change) {
  const levelOn = (axis) => levels[axis] ?? scale.default;
  const move = (axis, level) => change(axis, clamp(Math.round(level / NOTCH) * NOTCH, 0, scale.top));
  const handle = (axis) => {
    const [cx, cy] = pointAt(scale, axis, levelOn(axis));
    const drag = acting(({ clientX, clientY, currentTarget }) => {
      const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(currentTarget.getScreenCTM().inverse());
      const [alongX, alongY] = direction(scale, axis);
      move(axis, ((x * alongX + y * alongY - HUB) * scale.top) / (RIM - HUB));
    });
    return h("circle.handle", {
      cx,
      cy,
      r: 6.5,
      class: levels[axis] == null && "unset",
      role: "slider",
      tabindex: 0,
      "aria-label": LABELS[axis],
      "aria-valuemin": 0,
      "aria-valuemax": scale.top,
      "aria-valuenow": levelOn(axis),
      "aria-valuetext": `level ${levelOn(axis)}, ${amount(axis, amountAt(scale, axis, levelOn(axis)))}`,
      onpointerdown: (event) => event.currentTarget.setPointerCapture(event.pointerId),
      onpointermove: (event) => {
        if (event.currentTarget.hasPointerCapture(event.pointerId)) drag(event);
      },
      onkeydown: acting((event) => {
        if (!(event.key in KEYS)) return;
        event.preventDefault();
        move(axis, levelOn(axis) + KEYS[event.key]);
      }),
    });
  };
  const points = axesOf(scale).map((axis) => pointAt(scale, axis, levelOn(axis)));
  const shape = h("g.shape.estimated", h("polygon", { points: points.join(" ") }));
  return chart(
    scale,
    { class: "editable", role: "group", "aria-label": "Radar chart" },
    shape,
    axesOf(scale).map(handle),
  );
}

/** As a Compose file would have it. */
export function radarText(scale, levels) {
  const stated = axesOf(scale).filter((axis) => levels[axis] != null);
  return `radar: {${stated.map((axis) => `${axis}: ${levels[axis]}`).join(", ")}}`;
}
