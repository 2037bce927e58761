// Keeps fresh what the page shows, and asks for nothing else: the fleet's links may be thin.

import { ask, query } from "./session.js";

const GRACE_MS = 5000;
const RETRY_MS = 3000;
const KEPT = 40;

const feeds = new Map();
let shown = new Set();
let draw = () => {};
let isQueued = false;

class Feed {
  data = null;
  error = null;
  at = 0;
  askedAt = 0;
  dueAt = 0;

  constructor(path, everyS, merge) {
    Object.assign(this, { path, everyMs: 1000 * everyS, merge });
  }

  /** The last call failed, or this one hangs, or the data is from before the page looked away. */
  get isStale() {
    return Boolean(this.data) && (Boolean(this.error) || Date.now() - this.dueAt > GRACE_MS);
  }

  /** The cluster or the server gave an answer, and it was no. */
  get isRefused() {
    return this.error?.status < 500;
  }

  get isCutOff() {
    return Boolean(this.error) && !this.isRefused;
  }

  async refresh() {
    this.askedAt = Date.now();
    try {
      this.data = this.merge(await ask(this.path), this);
      [this.error, this.at] = [null, Date.now()];
    } catch (error) {
      this.error = error;
      if (error.status === 401 || error.status === 403) this.data = null;
    }
    // A slow cluster is asked less often. An outage is looked at again soon, and a refusal is not.
    const pause = Math.max(this.everyMs, 2 * (Date.now() - this.askedAt));
    [this.askedAt, this.dueAt] = [0, Date.now() + (this.isCutOff ? RETRY_MS : pause)];
    redraw();
  }
}

/** A view calls this each time that it is drawn. `merge` may keep parts of the feed's last data. */
export function use(name, params, everyS, merge = (data) => data) {
  const path = name + query(params);
  const feed = feeds.get(path) ?? new Feed(path, everyS, merge);
  feeds.delete(path);
  feeds.set(path, feed);
  if (feeds.size > KEPT) feeds.delete(feeds.keys().next().value);
  shown.add(feed);
  return feed;
}

export const shownFeeds = () => [...shown];

/** After a change, what is on the page is asked for at once. */
export function expire() {
  feeds.forEach((feed) => (feed.dueAt = Math.min(feed.dueAt, Date.now())));
}

export function redraw() {
  if (isQueued) return;
  isQueued = true;
  queueMicrotask(() => {
    [isQueued, shown] = [false, new Set()];
    draw();
    for (const feed of shown) if (!feed.askedAt && Date.now() >= feed.dueAt) feed.refresh();
  });
}

export function start(drawPage) {
  draw = drawPage;
  const tick = () => document.hidden || redraw();
  setInterval(tick, 1000);
  document.addEventListener("visibilitychange", tick);
  redraw();
}
