// The form that deploys a Compose text, with a radar chart to drag for each service.

import { useNodes, useScale } from "./cluster.js";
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

const submitting = (action, replaces) =>
  acting(async () => {
    await submit(action, replaces);
    document.querySelector("[aria-label=Outcome]")?.scrollIntoView({ block: "nearest" });
  });

function formCard() {
  const { fields, reading, flaw } = draft;
  const bound = (name) => ({
    value: fields[name],
    spellcheck: "false",
    oninput: acting((event) => edit({ [name]: event.target.value })),
  });
  const zones = [...new Set((useNodes().data?.rows ?? []).map((node) => node.zone))].sort();
  const isReady = draft.isRead && reading && !flaw && !draft.isBusy;
  const action = (name, text) =>
    h(
      "button",
      { type: "button", class: name, disabled: !isReady, onclick: submitting(name) },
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
      h("small", "The text can read no file or variable of this machine."),
      action("preview", "Preview"),
      action("deploy", "Deploy"),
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
  const body = error ? refusal(error) : deploy ? receipt(deploy) : forecast(preview);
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

/** The form has none of the command's options, so for a loss of data it gives the command. */
function refusal(error) {
  const command = `fogorch deploy FILE --name ${draft.reading?.stack} --allow-empty`;
  return [
    failure(error),
    error.loses_data &&
      h("p", "Nothing was changed. To start empty, save the text and run ", h("code", command), "."),
  ];
}

function offer({ stack, version, author, token }) {
  return h(
    ".actions.notice.warn",
    h(
      "span",
      `The stack ${stack} exists, in version ${version} by ${author}. `,
      "Nothing has been changed yet. This text would replace its whole file.",
    ),
    h("button.deploy", { type: "button", onclick: submitting("deploy", token) }, `Replace ${stack}`),
  );
}

function receipt({ stack, version, changed, copies }) {
  const text = changed
    ? `Version ${version} of ${stack} is stored on ${counted(copies, "node")}. `
    : `${stack} is unchanged. `;
  return notice("good", text, h("a", { href: link("stacks", { stack }) }, "See its tasks."));
}

function forecast({ existing, changes, placements }) {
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
    existing && offer(existing),
    changes.length
      ? paged("changes", changes, 8, (shown) => table(["Service", "Change"], shown.map(change)))
      : h("p.summary", "Nothing would change."),
    paged("placements", placements, 8, (shown) => table(["Slot", "From real bids"], shown.map(placement))),
  ];
}
