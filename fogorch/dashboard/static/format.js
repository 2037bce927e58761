// Figures as people read them.

export const LABELS = {
  cpu: "CPU",
  memory: "Memory",
  disk: "Disk",
  net_in: "Net in",
  net_out: "Net out",
  disk_read: "Disk read",
  disk_write: "Disk write",
};

const SIZES = ["B", "KiB", "MiB", "GiB", "TiB"];
const SPANS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const TIMES = {
  minute: new Intl.DateTimeFormat(undefined, CLOCK),
  second: new Intl.DateTimeFormat(undefined, { ...CLOCK, second: "2-digit" }),
  day: new Intl.DateTimeFormat(undefined, { ...CLOCK, month: "short", day: "numeric" }),
};

export const brief = (number, digits = 3) => String(Number(number.toPrecision(digits)));
export const percent = (share) => (share == null ? "?" : `${Math.round(100 * share)}%`);
export const counted = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const clamp = (number, low, high) => Math.min(high, Math.max(low, number));
export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

export function amount(metric, value) {
  if (value == null) return "–";
  if (metric === "cpu") return `${brief(value, value < 1 ? 2 : 3)} ${value === 1 ? "core" : "cores"}`;
  const power = clamp(Math.floor(Math.log2(value || 1) / 10), 0, SIZES.length - 1);
  return `${brief(value / 1024 ** power)} ${SIZES[power]}${metric.includes("_") ? "/s" : ""}`;
}

export function duration(seconds) {
  const [size, unit] = SPANS.find(([size]) => seconds >= size) ?? SPANS.at(-1);
  return `${Math.floor(seconds / size)} ${unit}`;
}

export const age = (atMs) => duration(Math.max(0, Date.now() - atMs) / 1000);

/** A node's clock can say anything. */
export const time = (seconds, style = "second") => TIMES[style].format(1000 * clamp(seconds, 0, 2 ** 37));
