// The form that deploys a Compose text, with a radar chart to drag for each service.

import { useNodes, useScale, useTasks } from "./cluster.js";
import { h } from "./dom.js";
import { draft, edit, resetLevels, setLevel, submit } from "./draft.js";
import { amount, counted, LABELS } from "./format.js";
import { acting, card, choices, empty, failure, notice, paged, table } from "./parts.js";
import { amountAt, axesOf, radarInput, radarText } from "./radar.js";
import { link } from "./session.js";

const EXAMPLE = `name: hello
services:
  web:
    image: nginx:alpine
    deploy: {replicas: 2}
    x-fogorch:
      radar: {cpu: 2, memory: 1.5, net_out: 3}
`;

let chosen;

export function deployView() {
  return h(".columns.halves.form", formCard(), h(".column", radarCard(), outcomeCard()));
}

function formCard() {
  const { fields, reading, flaw } = draft;
  const bound = (name) => ({
    value: fields[name],
    spellcheck: "false",
    oninput: acting((event) => edit({ [name]: event.target.value })),
  });
  const zones = [...new Set((useNodes().data?.rows ?? []).map((node) => node.zone))].sort();
  const isReady = draft.isRead && reading && !flaw && !draft.isBusy;
  const isUpdate = reading && !flaw && useTasks().data?.rows.some((task) => task.stack === reading.stack);
  const action = (name, text) =>
    h(
      "button",
      { type: "button", class: name, disabled: !isReady, onclick: acting(() => submit(name)) },
      text,
    );
  return card(
    "Compose file",
    !fields.text &&
      h(
        "button",
        { type: "button", onclick: acting(() => edit({ text: EXAMPLE })) },
        "Start from an example",
      ),
    h(
      ".fields",
      h(
        "label",
        "Stack",
        h("input", { ...bound("name"), placeholder: reading?.stack ?? "The file's name key" }),
      ),
      h(
        "label",
        "Home zone",
        h("input", { ...bound("zone"), list: "zones", placeholder: "That of the node reached" }),
      ),
      h(
        "datalist",
        { id: "zones" },
        zones.map((value) => h("option", { value })),
      ),
    ),
    h("textarea", {
      ...bound("text"),
      "aria-label": "Compose text",
      placeholder: "Paste a Compose file here.",
      wrap: "off",
    }),
    h(
      "",
      { role: "status" },
      flaw ? failure(flaw) : reading?.warnings.map((warning) => notice("warn", warning)),
    ),
    h(
      ".actions",
      h(
        "small",
        isUpdate
          ? `${reading.stack} exists, so this replaces its whole file.`
          : "The text can read no file or variable of this machine.",
      ),
      action("preview", "Preview"),
      action("deploy", isUpdate ? "Update" : "Deploy"),
    ),
  );
}

function radarCard() {
  const [scale, services] = [useScale().data, draft.reading?.services ?? []];
  const service = services.find(({ name }) => name === chosen) ?? services[0];
  if (!scale || !service)
    return card("Radar chart", null, empty("Each service of the file gets a chart here."));
  const levels = { ...service.radar, ...draft.dragged.get(service.name) };
  const row = (axis) =>
    h(
      "tr",
      { class: levels[axis] == null && "muted" },
      h("td", LABELS[axis]),
      h("td.number", levels[axis] ?? "unset"),
      h("td.number", amount(axis, amountAt(scale, axis, levels[axis] ?? scale.default))),
    );
  const reset = h("button", { type: "button", onclick: acting(() => resetLevels(service.name)) }, "Reset");
  return card(
    "Radar chart",
    choices(
      "Service",
      services.map(({ name }) => [name, name]),
      service.name,
      (name) => (chosen = name),
    ),
    h(
      ".comparison.editing",
      radarInput(scale, levels, (axis, level) => setLevel(service.name, axis, level)),
      table(["Axis", "#Level", "#Stands for"], axesOf(scale).map(row)),
    ),
    draft.dragged.has(service.name)
      ? h(
          ".actions",
          h("small", "To keep it, write under x-fogorch: ", h("code", radarText(scale, levels))),
          reset,
        )
      : h(".actions", h("small", "Drag a corner, or give it the focus and use the arrow keys.")),
  );
}

function outcomeCard() {
  const { preview, deploy, error } = draft.outcome ?? {};
  if (draft.isBusy) return card("Outcome", null, empty("Asking the cluster…"));
  if (!draft.outcome) return null;
  const warnings =
    (preview ?? deploy)?.warnings.filter((each) => !draft.reading?.warnings.includes(each)) ?? [];
  const body = error ? failure(error) : deploy ? receipt(deploy) : forecast(preview);
  return card(
    "Outcome",
    null,
    h(
      "",
      { role: "status" },
      body,
      warnings.map((warning) => notice("warn", warning)),
    ),
  );
}

function receipt({ stack, version, changed, copies }) {
  const text = changed
    ? `Version ${version} of ${stack} is stored on ${counted(copies, "node")}. `
    : `${stack} is unchanged. `;
  return notice("good", text, h("a", { href: link("stacks", { stack }) }, "See its tasks."));
}

function forecast({ changes, placements }) {
  const change = ({ service, key, old, new: now }) =>
    h(
      "tr",
      h("td", service),
      h(
        "td.remark",
        key ? `${key}: ${old ?? "unset"} → ${now ?? "unset"}` : now == null ? "removed" : `added ${now}`,
      ),
    );
  const placement = ({ services, replicas, summary }) =>
    h(
      "tr",
      h("td", services.join("+"), replicas.length > 1 ? ` × ${replicas.length}` : `/${replicas[0]}`),
      h("td.remark", summary),
    );
  return [
    changes.length
      ? paged("changes", changes, 8, (shown) => table(["Service", "Change"], shown.map(change)))
      : h("p.summary", "Nothing would change."),
    paged("placements", placements, 8, (shown) => table(["Slot", "From real bids"], shown.map(placement))),
  ];
}
