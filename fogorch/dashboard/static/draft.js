// What the deploy form holds, and the calls that it makes. It outlives a visit to another view.

import { expire, redraw } from "./feeds.js";
import { ask } from "./session.js";

const TYPING_MS = 250;
const CONFLICT = 409;

export const draft = {
  fields: { name: "", zone: "", text: "" },
  /** Levels that were set on the chart, by service and axis. */
  dragged: new Map(),
  /** The last reading of the text that worked. `flaw` is why the present one does not. */
  reading: null,
  flaw: null,
  isRead: false,
  isBusy: false,
  /** One of `preview`, `deploy` and `error`. */
  outcome: null,
};

let timer;
let edits = 0;

export function edit(changes) {
  const fields = (draft.fields = { ...draft.fields, ...changes });
  draft.isRead = false;
  forgetOutcome();
  clearTimeout(timer);
  timer = setTimeout(() => read(fields), TYPING_MS);
}

export function setLevel(service, axis, level) {
  draft.dragged.set(service, { ...draft.dragged.get(service), [axis]: level });
  forgetOutcome();
}

export function resetLevels(service) {
  draft.dragged.delete(service);
  forgetOutcome();
}

/** `action` is "preview" or "deploy". `replaces` is the token of a stack that the user agrees to replace. */
export async function submit(action, replaces) {
  const body = { ...draft.fields, radars: Object.fromEntries(draft.dragged), replaces };
  const editsThen = edits;
  Object.assign(draft, { isBusy: true, outcome: null });
  const outcome = await send(action, body);
  if (outcome.deploy) expire();
  if (!outcome.preview || edits === editsThen) draft.outcome = outcome;
  draft.isBusy = false;
  redraw();
}

/** A deploy that would replace a stack unasked becomes a preview, which offers to replace it. */
async function send(action, body) {
  try {
    return { [action]: await ask(action, body) };
  } catch (error) {
    return error.status === CONFLICT ? send("preview", body) : { error };
  }
}

function forgetOutcome() {
  edits += 1;
  draft.outcome = null;
}

async function read(fields) {
  let found = { reading: null, flaw: null };
  try {
    if (fields.text.trim()) found.reading = await ask("check", fields);
  } catch (flaw) {
    found = { flaw };
  }
  if (fields !== draft.fields) return;
  if (!found.flaw) dropOverruled(draft.reading, found.reading);
  Object.assign(draft, found, { isRead: true });
  redraw();
}

/** The later word counts: a service whose chart is then changed in the text loses what was dragged. */
function dropOverruled(before, after) {
  const stated = (reading, name) =>
    JSON.stringify(reading?.services.find((each) => each.name === name)?.radar);
  for (const name of draft.dragged.keys()) {
    if (stated(before, name) !== stated(after, name)) draft.dragged.delete(name);
  }
}
