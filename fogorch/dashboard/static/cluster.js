// The feeds that several views share, and what their rows mean.

import { use } from "./feeds.js";

const FIELDS = { cpu: "cpu_millis", memory: "memory_bytes", disk: "disk_bytes" };
const TONES = {
  good: ["alive", "running", "done"],
  busy: ["starting", "checking", "standby", "stopping", "away"],
  warn: ["waiting", "restarting", "stopped", "suspect"],
  bad: ["lost", "failed", "unhealthy", "unknown"],
};

export const RESOURCES = Object.keys(FIELDS);

export const useNodes = () => use("nodes", {}, 2, keepSilentZones);
export const useTasks = () => use("tasks", {}, 3, keepSilentZones);
export const useEvents = () => use("events", {}, 10);
export const useScale = () => use("scale", {}, Infinity);

/** A zone that does not answer has no rows. Its last ones stay, with the time that they were `seenAt`. */
function keepSilentZones(report, last) {
  const silent = (last.data?.rows ?? []).filter((row) => report.unreachable.includes(`zone ${row.zone}`));
  return { ...report, rows: [...report.rows, ...silent.map((row) => ({ seenAt: last.at, ...row }))] };
}

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "busy";
export const stateOf = (row) => (row.seenAt ? "unknown" : row.state);
export const isSound = (row) => toneOf(stateOf(row)) === "good";
export const slotName = (task) => `${task.service}/${task.replica}`;
export const slotOf = ({ stack, group, replica, node }) => ({ stack, group, replica, node });

/** In cores or bytes. `part` is "used", "reserved" or "capacity". */
export function amountOf(node, part, resource) {
  return node[part] && node[part][FIELDS[resource]] / (resource === "cpu" ? 1000 : 1);
}

export function shareOf(node, part, resource) {
  return node[part] && amountOf(node, part, resource) / (amountOf(node, "capacity", resource) || Infinity);
}

export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
