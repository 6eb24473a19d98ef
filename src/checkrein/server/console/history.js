// Every action as a table, and the page of a single one.
import { actionPath, address, api, collect, complain, keepFresh } from "./api.js";
import { Card } from "./card.js";
import { button, choice, element, field, fill, link, part, table } from "./dom.js";
import { actionLink, empty, heading, pair, panel, person, session, summary, tag, threadLink, title } from "./parts.js";
import { label, phrase, when, words } from "./words.js";

const PAGE = 50;
let lastSearch = {}; // so that Back from an action leads to the same list

const row = (action) => [
  when(action.created),
  part("", link(actionLink(action.id), title(action)), part("small clip", summary(action))),
  action.undoes ? words.onBehalf(person(action), action.ordered_by) : person(action),
  (action.status !== "rejected" && action.votes.join(", ")) || action.approver || "—",
  tag(action.status),
];

export function history(page) {
  const tools = Object.keys(session.me.tools).map((name) => [name, label(name)]);
  const inputs = {
    q: element("input", { type: "search", maxLength: 256, placeholder: words.searchHint }),
    status: choice([["", words.any], ...Object.entries(words.statuses)]),
    tool: choice([["", words.any], ...tools]),
    since: element("input", { type: "date", min: "1970-01-02", max: "2999-12-31" }),
    until: element("input", { type: "date", min: "1970-01-02", max: "2999-12-31" }),
  };
  for (const [name, value] of Object.entries(lastSearch)) inputs[name].value = value;
  const [results, csv] = [part("results"), link("", words.exportCsv, "button")];
  let newest = 0;

  function query() {
    lastSearch = Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, input.value]));
    const { since, until, ...rest } = lastSearch;
    const times = { since: since && new Date(`${since}T00:00`) / 1000, until: until && new Date(`${until}T24:00`) / 1000 };
    return new URLSearchParams(Object.entries({ ...rest, ...times, order: "newest" }).filter(([, value]) => value));
  }

  async function search(wanted = query(), found = [], after = null) {
    const mine = ++newest;
    csv.href = address(`actions.csv?${wanted}`);
    const { items, next } = await collect(`actions?${wanted}`, PAGE, after);
    if (mine !== newest) return;
    const [all, isPartial] = [[...found, ...items], next && items.length < PAGE];
    complain(null);
    fill(
      results,
      all.length ? table([words.time, words.action, words.who, words.decider, words.status], all.map(row), "actions") : !next && empty(words.noActions),
      isPartial && part("small", words.partly),
      next && button(isPartial ? words.searchOn : words.more, () => search(wanted, all, next).catch(complain)),
    );
  }

  const submit = (event) => {
    event?.preventDefault();
    if (form.checkValidity()) search().catch(complain);
  };
  const names = { q: words.search, status: words.status, tool: words.action, since: words.fromDay, until: words.toDay };
  const fields = Object.entries(inputs).map(([name, input]) => field(names[name], input));
  const form = element("form", { className: "filters", role: "search", onsubmit: submit }, fields, element("button", {}, words.search));
  for (const name of ["status", "tool", "since", "until"]) inputs[name].onchange = submit;
  fill(page, heading("history", csv), form, results);
  submit();
}

// When this changes, an action's page has other parts and buttons.
const outline = ({ status, can, undos, undo_is_halted }) => JSON.stringify([status, can, undos, undo_is_halted]);

export async function action(page, signal, id) {
  const card = new Card(await api(actionPath(id)), { full: true });
  if (signal.aborted) return;
  const [{ shown }, changes] = [card, element("ol", { className: "story" })];
  const story = Object.assign(panel(words.story, changes), { hidden: true });
  const mayTrace = shown.can.includes("trace");
  const about = element(
    "dl",
    { className: "panel about" },
    pair(words.key, element("code", {}, shown.id)),
    pair(words.thread, mayTrace && session.me.has_chat ? link(threadLink(shown.thread_id), shown.thread_id) : shown.thread_id),
    shown.undoes && pair(words.reversed, link(actionLink(shown.undoes), shown.undoes)),
    mayTrace && element("a", { href: address(`${actionPath(id)}/trace`), target: "_blank" }, words.trace),
  );
  const change = ({ at, status, what, by }) =>
    element("li", {}, part("top", tag(status, words.statuses[status] ?? words.statuses[status === "waiting" ? "started" : "not_done"]), part("small", [by, when(at)].filter(Boolean).join(" · "))), phrase(what));
  let told = null;

  async function refresh() {
    await card.refresh();
    if (card.erased) return fill(page, empty(words.erased));
    const { now } = card;
    if (now.status !== "pending" && outline(now) !== outline(card.shown) && !card.problem) card.draw(now);
    if (told === card.now.updated || !(mayTrace || shown.approvers.length)) return;
    const { updated } = card.now;
    fill(changes, (await api(`${actionPath(id)}/story`)).changes.map(change));
    [told, story.hidden] = [updated, false];
  }

  fill(page, part("heading", element("h1", {}, title(shown))), part("columns", part("stack", card.node, story), about));
  keepFresh(refresh, signal);
}
