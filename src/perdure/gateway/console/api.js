// The REST API. The token goes in a header and never in a cookie, so no other site can ride on it.

const KEY = `perdure token ${location.pathname}`;

export const session = {
  me: null,
  onLost() {},
  get token() {
    return localStorage.getItem(KEY);
  },
  set token(token) {
    if (token) localStorage.setItem(KEY, token);
    else localStorage.removeItem(KEY);
  },
  get isOperator() {
    return this.me.roles.includes("operator");
  },
};

/** An integer too large for a double keeps its digits: it may be an account number. */
export function parse(text) {
  return JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (session.token) headers.Authorization = `Bearer ${session.token}`;
  let response;
  try {
    response = await fetch(`api/${path}`, { ...options, headers });
  } catch {
    throw new Error("The gateway cannot be reached. Threads go on without it.");
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const error = Object.assign(new Error(detail ?? `The gateway replied ${response.status}.`), { status: response.status });
  if (response.status === 401 && session.me) session.onLost(error);
  throw error;
}

export async function get(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const search = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== ""));
  return parse(await (await request(`${path}?${search}`)).text());
}

/** The first `most` items of a paged list, with the last page's `next` and `total`. */
export async function pages(path, query = {}, most = Infinity) {
  const items = [];
  let page = {};
  do {
    page = await get(path, { ...query, cursor: page.next, limit: Math.min(most - items.length, 500) });
    items.push(...page.items);
  } while (page.next && items.length < most);
  return { ...page, items };
}

export async function post(path, body = {}) {
  return parse(await (await request(path, { method: "POST", body: JSON.stringify(body) })).text());
}

export const threadPath = (id) => `threads/${encodeURIComponent(id)}`;

export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Hands each batch of a thread's events to `take`, and rejoins after any drop, until `signal` aborts. */
export async function follow(id, after, signal, take, onConnection) {
  while (!signal.aborted) {
    try {
      const response = await request(`${threadPath(id)}/stream?follow=true&after=${after}`, { signal });
      onConnection(null);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
        const lines = (rest + chunk.value).split("\n");
        rest = lines.pop();
        const events = lines.filter((line) => line.startsWith("data: ")).map((line) => parse(line.slice(6)));
        after = events.at(-1)?.number ?? after;
        take(events);
      }
    } catch (error) {
      if (signal.aborted) return;
      onConnection(error);
      if (error.status === 404) return;
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}
