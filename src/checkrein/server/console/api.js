// Talks to the server, wherever that is mounted.
import { element } from "./dom.js";
import { phrase, words } from "./words.js";

export const address = (path) => new URL(`../${path}`, import.meta.url).href;
export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
export const actionPath = (id) => `actions/${encodeURIComponent(id)}`;
export const threadPath = (id) => `threads/${encodeURIComponent(id)}`;

// A code with words of its own needs no more. For any other, the server's detail says why.
export class Refusal extends Error {
  constructor(code, detail = "") {
    super(words.problems[code] ?? (phrase(detail) || words.refused));
    this.code = code;
  }
}

// With a body it is a POST.
export async function api(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path), body ? post : {}).catch(() => {
    throw new Refusal(body ? "no_answer" : "offline");
  });
  const data = await response.json().catch(() => null);
  if (response.ok) return data;
  throw new Refusal(data?.code ?? (response.status === 413 ? "too_large" : "unavailable"), data?.detail);
}

// Reads pages until it has `wanted` items. A page can be short, so it gives up after a few of those.
export async function collect(path, wanted, after = null) {
  const items = [];
  for (let pages = 0; pages < 5 + wanted / 200; pages++) {
    const query = new URLSearchParams({ limit: Math.min(200, wanted - items.length), ...(after && { after }) });
    const page = await api(`${path}${path.includes("?") ? "&" : "?"}${query}`);
    items.push(...page.items);
    after = page.next;
    if (!after || items.length >= wanted) break;
  }
  return { items, next: after };
}

const toast = element("p", { className: "toast", role: "alert", hidden: true });
document.body.append(toast);

// It floats, so that nothing moves when it comes and goes.
export function complain(error) {
  toast.hidden = !error;
  toast.textContent = error?.message ?? "";
}

export async function keepFresh(refresh, signal, every = 2500) {
  for (let first = true; !signal?.aborted; first = false) {
    if (first || !document.hidden) await refresh().then(() => complain(null), complain);
    await sleep(every);
  }
}
