// Stacks: each service's radar chart, the tasks, and the bids behind one of them.

import { advicePanel } from "./advice.js";
import { bidsPanel } from "./bids.js";
import { groupBy, isSound, slotName, slotOf, stateOf, useTasks } from "./cluster.js";
import { h } from "./dom.js";
import { empty, entry, health, matches, paged, panel, pill, search, silence, table, tally } from "./parts.js";
import { link } from "./session.js";

const wanted = { stack: "", task: "" };
let lastShown;

export function stacksView(params) {
  const tasks = useTasks();
  const stacks = groupBy(tasks.data?.rows ?? [], (task) => task.stack);
  // A stack that is deployed meanwhile must not take the place of the one that is being read.
  const stack = (lastShown =
    params.stack ?? (stacks.has(lastShown) ? lastShown : stacks.keys().next().value));
  const rows = (stacks.get(stack) ?? []).toSorted((one, other) => isSound(one) - isSound(other));
  const slot = params.group ? params : rows[0] && slotOf(rows[0]);
  const details = stack && [
    h(
      ".line.title",
      h("h1", stack),
      h(
        ".tags",
        [...groupBy(rows, stateOf)].map(([state, found]) => tally(state, found.length)),
      ),
    ),
    advicePanel(stack),
    h(".columns.halves", tasksPanel(tasks, stack, rows, slot), slot && bidsPanel(slot, rows)),
  ];
  return h(".columns.side-left", listPanel(tasks, stacks, stack), h(".column", details));
}

function listPanel(tasks, stacks, chosen) {
  const line = ([name, rows]) => {
    const count = h("small", `${rows.filter(isSound).length} of ${rows.length}`);
    return entry(
      link("stacks", { stack: name }),
      name === chosen,
      h(".line", h("b", name), count),
      health(rows),
    );
  };
  const found = [...stacks].filter(([name]) => matches(wanted.stack, name));
  return panel("Stacks", tasks, ({ unreachable }) => [
    stacks.size
      ? [
          search("Find a stack", wanted.stack, (text) => (wanted.stack = text)),
          paged("stacks", found, 14, (shown) => h(".list", shown.map(line))),
        ]
      : h("p.empty", "There are none yet. ", h("a", { href: link("deploy") }, "Deploy one.")),
    silence(unreachable),
  ]);
}

function tasksPanel(tasks, stack, rows, slot) {
  const isChosen = (task) => link("stacks", slotOf(task)) === link("stacks", slotOf(slot));
  const row = (task) => {
    const remarks = [
      task.detail,
      task.restarts > 0 && `restarts: ${task.restarts}`,
      !task.current && "not current",
    ];
    return h(
      "tr",
      { "aria-current": isChosen(task) && "true" },
      h("td", h("a", { href: link("stacks", slotOf(task)) }, slotName(task))),
      h("td", pill(stateOf(task))),
      h("td", task.node ? h("a.quiet", { href: link("fleet", { node: task.node }) }, task.node) : "–"),
      h("td.remark", remarks.filter(Boolean).join("; ") || task.ports.map(portText).join(", ")),
    );
  };
  const found = rows.filter((task) =>
    matches(wanted.task, slotName(task), stateOf(task), task.node, task.zone),
  );
  const draw = (shown) => table(["Task", "State", "Node", "Detail"], shown.map(row));
  const body = () =>
    found.length ? paged(`tasks ${stack}`, found, 12, draw) : empty("There are no such tasks.");
  return panel(
    "Tasks",
    tasks,
    body,
    search("Find a task", wanted.task, (text) => (wanted.task = text)),
  );
}

const portText = (port) => `${port.published}→${port.target}/${port.protocol}`;
