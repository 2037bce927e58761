// The token, the calls that carry it, and where in the dashboard we are.

/** Takes the token out of the address. It is stored for this port alone, so that links open in new tabs. */
export function takeToken() {
  const token = location.hash.match(/^#token=([\w-]+)$/)?.[1];
  if (token) {
    localStorage.setItem("token", token);
    history.replaceState(null, "", "/");
  }
  return Boolean(token);
}

/** Posts if there is a `body`. A failure has the server's `status`, or none if that did not answer. */
export async function ask(path, body) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const posting = body && {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  let response, answer;
  try {
    response = await fetch(`/api/${path}`, { headers, ...posting });
    answer = await response.json();
  } catch {
    throw new Error("`fogorch ui` does not answer; see whether it still runs");
  }
  if (!response.ok) throw Object.assign(new Error(answer.error), answer, { status: response.status });
  return answer;
}

export function query(params) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const link = (view, params = {}) => `#${view}${query(params)}`;

export function place() {
  const [view, params] = location.hash.slice(1).split("?");
  return { view, params: Object.fromEntries(new URLSearchParams(params)) };
}
