// The frame of the console, and which page each address opens.
import { api, complain, keepFresh } from "./api.js";
import { attention } from "./attention.js";
import { thread, tryIt } from "./conversations.js";
import { button, element, fill, link, part } from "./dom.js";
import { action, history } from "./history.js";
import { inbox } from "./inbox.js";
import { overview } from "./overview.js";
import { empty, session } from "./parts.js";
import { people } from "./people.js";
import { switchLanguage, words } from "./words.js";

const [side, page] = ["side", "page"].map((id) => document.getElementById(id));
const COUNTED = 20; // beyond which a badge only says that there are more
const links = new Map();
let leaving = null;

async function open(pages) {
  leaving?.abort();
  const { signal } = (leaving = new AbortController());
  const [, wanted, ...rest] = location.hash.split("/");
  // An alert links to a stalled task's thread, and a guard has no conversations to show.
  if (wanted === "threads" && !pages.has(wanted) && pages.has("attention")) return location.replace("#/attention");
  const name = wanted || "inbox";
  for (const [each, made] of links) made.ariaCurrent = each === name ? "page" : null;
  document.title = `${words.pages[name] ?? words.details} · checkrein`;
  complain(null);
  if (!pages.has(name)) return fill(page, empty(words.problems.not_found));
  fill(page);
  try {
    await pages.get(name)(page, signal, rest.length ? decodeURIComponent(rest.join("/")) : undefined);
  } catch (error) {
    if (!signal.aborted) fill(page, empty(error.code ? error.message : words.problems.not_found));
  }
}

async function count(name, ...paths) {
  const lists = await Promise.all(paths.map((path) => api(`${path}limit=${COUNTED}`)));
  const found = lists.flatMap((list) => list.items).length;
  links.get(name).lastChild.textContent = found ? `${found}${lists.some((list) => list.next) ? "+" : ""}` : "";
}

function start(me) {
  session.me = me;
  const operated = (draw) => me.is_operator && draw;
  const all = { inbox, attention: operated(attention), history, overview: operated(overview), people: operated(people), try: me.has_chat && tryIt };
  const pages = new Map(Object.entries({ ...all, actions: action, threads: me.has_chat && thread }).filter(([, draw]) => draw));
  for (const name of Object.keys(all).filter((each) => pages.has(each))) {
    links.set(name, element("a", { href: `#/${name}` }, words.pages[name], element("span", { className: "count" })));
  }
  const where = [me.is_operator && words.operator, me.runs_installation ? words.allTenants : me.tenant];
  fill(
    side,
    button(words.skip, () => page.focus(), "skip"),
    part("brand", element("img", { src: "icon.svg", alt: "" }), link("#/inbox", "checkrein")),
    element("nav", {}, [...links.values()]),
    part("me", part("", element("b", {}, me.id), part("small", where.filter(Boolean).join(" · "))), button(words.otherLanguage, switchLanguage, "plain")),
  );
  addEventListener("hashchange", () => (open(pages), page.focus({ preventScroll: true }), scrollTo(0, 0)));
  open(pages);
  keepFresh(() => Promise.all([count("inbox", "actions?status=pending&"), me.is_operator && count("attention", "unsettled?", "stalled?")]), null, 5000);
}

api("me").then(start, (error) => fill(page, empty(error.code === "offline" ? words.problems.no_answer : error.message)));
