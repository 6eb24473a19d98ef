// The console's own chat, and somebody else's thread as an operator reads it.
import { api, complain, threadPath } from "./api.js";
import { Card } from "./card.js";
import { Chat, newId, ThreadList } from "./chat.js";
import { button, element, fill, part } from "./dom.js";
import { heading } from "./parts.js";
import { words } from "./words.js";

const cards = new Map();
const tryLink = (id) => `#/try/${encodeURIComponent(id)}`;
const threads = new ThreadList(tryLink);
let own = null; // kept between visits, with its drafts
let unused = newId();

function card(action) {
  if (cards.has(action.id)) cards.get(action.id).update(action);
  else cards.set(action.id, new Card(action));
  return cards.get(action.id).node;
}

export function tryIt(page, signal, id = unused) {
  own ??= new Chat({ card, onChange: () => threads.load().catch(complain) });
  const isNew = id === unused && !threads.items.some((each) => each.id === id);
  const start = button(words.newThread, () => (location.hash = tryLink((unused = newId()))));
  history.replaceState(null, "", tryLink(id));
  fill(page, heading("try"), part("talk", element("nav", { ariaLabel: words.conversation }, start, threads.node), own.node));
  own.open(id, { isNew });
  threads.show(id);
  threads.load().catch(complain);
  signal.addEventListener("abort", () => own.close());
}

export async function thread(page, signal, id) {
  const { user } = await api(`${threadPath(id)}?limit=1`);
  if (signal.aborted) return;
  const chat = new Chat({ card, readOnly: true });
  const top = part("heading", part("", element("h1", {}, words.conversation), element("p", {}, `${user || words.nobody} · ${id}`)));
  fill(page, top, part("talk alone", chat.node));
  chat.open(id);
  signal.addEventListener("abort", () => chat.close());
}
