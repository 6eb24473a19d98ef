// One action, with the buttons that its reader may use.
//
// A card never moves, and never changes its values, under the pointer. `update` touches only parts
// whose size is fixed, and a decision always names the revision that was drawn.
import { actionPath, api } from "./api.js";
import { askToDecide, askToEdit, askToSettle, askToUndo, showConversation } from "./dialogs.js";
import { button, dialog, element, fill, link, number, part, revealed } from "./dom.js";
import { actionLink, labelOf, pair, person, session, tag, title } from "./parts.js";
import { label, phrase, when, words } from "./words.js";

const OPEN = ["pending", "approved", "started", "unknown"];
const RECHECKED = 5; // cards that have ended, and that are read again in each round

// The ids of the last few actions that were decided in this tab. They outlast a reload.
const memory = () => `checkrein.decided.${location.pathname}.${session.me.id}`;
export const decidedHere = () => JSON.parse(sessionStorage.getItem(memory()) ?? "[]");
export const remember = (ids) => sessionStorage.setItem(memory(), JSON.stringify([...new Set([...ids, ...decidedHere()])].slice(0, 5)));

function value(name, text, notes = [], isWide = false) {
  const made = pair(name, element("bdi", {}, revealed(text) || "—"), notes);
  made.classList.toggle("wide", isWide || text.length > 14);
  return made;
}

function argument(action, { name, text, origins, before }) {
  const sources = origins.map(({ value: target, origin }) =>
    part(
      origin ? "origin" : "origin strange",
      target !== text && `${revealed(target)}: `,
      origin ? words.from(phrase(origin)) : words.noOrigin,
    ),
  );
  const change = before !== null && part("edited", words.before(revealed(before) || "—"));
  return value(labelOf(action, name), text, [change, ...sources], Boolean(change));
}

// What is only known about an action stands apart from what the action would do.
const aside = (heading, ...content) => part("aside", element("h4", {}, heading), ...content);

function undosOf({ undos, undo_is_halted }) {
  const row = ({ id, status, created, reason, will_retry, ordered_by }) =>
    part(
      "undo",
      part("top", link(actionLink(id), [words.undo, ordered_by, when(created)].filter(Boolean).join(" · ")), tag(status)),
      part("small", [status === "approved" && words.heldUp, will_retry && words.willRetry, status !== "pending" && phrase(reason)].filter(Boolean).join(" ")),
    );
  const rows = [...undos.map(row), undo_is_halted && part("warning", words.undoIsHalted)].filter(Boolean);
  return rows.length > 0 && aside(words.undos, rows);
}

// A write whose undo is under way must not look simply done.
function stateOf({ status, undos, undo_is_halted }) {
  const open = undos.find((each) => OPEN.includes(each.status) || each.will_retry);
  if (open) return [tag(status), tag(open.status, words.undoOf(words.statuses[open.status]))];
  return [tag(status), undo_is_halted && tag("pending", words.undoQueued)];
}

const quota = ({ name, used, most, left }) =>
  part(
    "quota",
    element("span", {}, `${words.quota}: ${label(name)}`),
    element("meter", { max: Number(most), value: Number(used), ariaLabel: label(name) }),
    element("b", {}, words.quotaLeft(number(left), number(most))),
  );

function keyOf({ id }) {
  const copy = button(words.copy, async () => {
    getSelection().selectAllChildren(code);
    if (navigator.clipboard) await navigator.clipboard.writeText(id).then(() => (copy.textContent = words.copied), () => {});
  });
  const code = element("code", {}, id);
  return part("key", part("", element("b", {}, words.key), code, part("small", words.unknownHelp)), copy);
}

function asked(action) {
  const [name, time] = [person(action), when(action.created)];
  if (action.ordered_by) return words.orderedBy(revealed(action.ordered_by), name, time);
  return (action.undoes ? words.reverses : words.askedBy)(name, time);
}

function standing(action) {
  const { status, approver, settled_by, votes, quorum, approvers } = action;
  if (status === "pending") {
    return [quorum > 1 && words.votes(votes, quorum), !action.can.includes("approve") && words.waitsFor(approvers)];
  }
  const names = votes.length ? votes.join(", ") : approver;
  return [
    approver && words.decidedBy(status === "rejected" ? approver : names, !["rejected", "withdrawn"].includes(status)),
    settled_by && words.settledBy(settled_by),
    status === "approved" && words.heldUp,
    action.will_retry && words.willRetry,
    phrase(action.reason),
  ];
}

export class Card {
  node = element("article", { className: "card" });

  // `onSelect` gives it a checkbox. `full` is for the action's own page, which also offers Undo.
  constructor(action, { onSelect, full = false } = {}) {
    Object.assign(this, { onSelect, full });
    this.node.classList.toggle("full", full);
    this.draw(action);
  }

  get isOpen() {
    return !this.erased && (OPEN.includes(this.now.status) || this.now.will_retry);
  }

  get isStale() {
    return this.now.status === "pending" && (this.shown.status !== "pending" || this.now.revision !== this.shown.revision);
  }

  get isDecidable() {
    return !this.busy && !this.erased && !this.isStale && this.now.can.includes("decide");
  }

  get isApprovable() {
    return this.isDecidable && this.now.can.includes("approve");
  }

  draw(action) {
    this.shown = this.now = action;
    const { status, reason, facts, result, expires } = action;
    const isPending = status === "pending";
    this.box = this.onSelect && element("input", { type: "checkbox", ariaLabel: `${words.select}: ${title(action)}`, onchange: this.onSelect });
    this.state = part("state");
    this.quotas = part("quotas", action.quotas.map(quota));
    this.why = element("span", {});
    this.makeNotice();
    const times = [asked(action), isPending && expires && words.expires(when(expires))];
    const known = Object.entries(facts ?? {}).map(([name, text]) => value(name, text));
    const links = part(
      "links",
      !this.full && link(actionLink(action.id), words.details),
      session.me.has_chat && action.can.includes("read") && button(words.conversation, () => showConversation(action), "plain"),
    );
    this.node.ariaLabel = title(action);
    fill(
      this.node,
      element("header", {}, this.box, part("name", element("h3", {}, title(action)), part("small", times.filter(Boolean).join(" · "))), this.state),
      element("dl", { className: "arguments" }, action.arguments.map((each) => argument(action, each))),
      this.full && undosOf(action),
      result !== null && aside(words.result, element("bdi", {}, revealed(typeof result === "string" ? result : JSON.stringify(result)) || "—")),
      known.length > 0 && aside(words.facts, element("dl", { className: "facts" }, known)),
      facts === null && part("warning", words.noFacts),
      isPending && reason && part("why", element("b", {}, words.why), this.why),
      this.quotas,
      action.can.includes("settle") && OPEN.includes(status) && keyOf(action),
      element("footer", {}, this.notice, links, part("buttons", (this.buttons = this.makeButtons()).map(([made]) => made))),
    );
    this.update(action);
  }

  // The notice has a fixed size. What does not fit into it can be read in a dialog.
  makeNotice() {
    const said = (this.said = part("text"));
    const all = button(words.readAll, () => dialog(title(this.shown), element("p", {}, said.textContent)), "plain");
    this.fit = () => {
      all.hidden = true; // the button takes room itself
      all.hidden = said.scrollHeight <= said.clientHeight + 1;
    };
    this.review = button(words.review, () => ((this.problem = null), this.draw(this.now)), "plain");
    this.notice = element("div", { className: "notice", role: "status", tabIndex: -1 }, said, part("", all, this.review));
    new ResizeObserver(this.fit).observe(this.notice);
  }

  // Each button comes with a test of whether it can be used now.
  makeButtons() {
    const { shown } = this;
    const may = (what) => shown.can.includes(what);
    const still = (what) => () => !this.busy && !this.erased && this.now.can.includes(what);
    const decidable = () => this.isDecidable;
    const settling = (done) => [
      button(done ? words.happened : words.didNotHappen, () => askToSettle(shown, done, (now) => this.update(now)), done ? "primary" : ""),
      () => still("settle")() && this.now.status === shown.status,
    ];
    const edit = async (changes) => {
      await this.decide({ approve: true, ...(changes && { edit: changes }) });
      this.draw(this.now);
    };
    const say = (error) => this.tell(error.message);
    const withdraw = () => api(`${actionPath(shown.id)}/withdrawal`, {}).then((now) => this.update(now), say);
    return [
      may("decide") && !shown.undoes && [button(words.edit, () => askToEdit(shown, edit)), decidable],
      may("decide") && [button(words.reject, () => askToDecide([shown], false, (reason) => this.decide({ approve: false, reason })), "danger"), decidable],
      may("decide") && [button(words.approve, () => this.decide({ approve: true }).catch(say), "primary"), () => this.isApprovable],
      may("withdraw") && !may("decide") && [button(words.withdraw, withdraw), still("withdraw")],
      may("settle") && shown.status !== "not_done" && settling(false),
      may("settle") && shown.status !== "done" && settling(true),
      may("undo") && this.full && [button(words.undo, () => askToUndo(shown, () => this.refresh()).catch(say), "danger"), still("undo")],
    ].filter(Boolean);
  }

  async decide(decision) {
    const hadFocus = this.node.contains(document.activeElement);
    this.busy = true;
    remember([this.shown.id]);
    this.tell(null);
    if (hadFocus) this.notice.focus({ preventScroll: true }); // its button has been disabled
    try {
      this.update(await api(`${actionPath(this.shown.id)}/decision`, { ...decision, revision: this.shown.revision }));
    } catch (error) {
      await this.refresh().catch(() => {});
      throw error;
    } finally {
      this.busy = false;
      this.update(this.now);
    }
  }

  async refresh() {
    if (this.erased) return;
    this.readAt = Date.now();
    try {
      this.update(await api(actionPath(this.shown.id)));
    } catch (error) {
      if (error.code !== "not_found") throw error;
      this.erase();
    }
  }

  // Nothing of an erased person stays on the page, but their card keeps its place.
  erase() {
    this.erased = true;
    this.node.style.height = `${this.node.getBoundingClientRect().height}px`;
    Object.assign(this.node, { className: "card erased", ariaLabel: words.erased });
    fill(this.node, words.erased);
    if (this.box) {
      this.box.checked = false;
      this.onSelect();
    }
  }

  tell(problem) {
    this.problem = problem;
    this.update(this.now);
  }

  update(action) {
    if (this.erased || action.updated < this.now.updated) return; // a slow answer must not replace a newer one
    if (action.status !== this.now.status) this.problem = null;
    this.now = action;
    const isPending = action.status === "pending";
    const said = this.isStale ? !this.problem && words.changed : this.busy ? words.working : standing(action).filter(Boolean).join(" ");
    const seen = JSON.stringify([action.status, said, this.problem]);
    if (seen !== this.seen || !this.state.firstChild) {
      this.seen = seen;
      fill(this.state, this.full ? stateOf(action) : tag(action.status));
      fill(this.said, this.problem && element("span", { className: "problem" }, `${this.problem} `), said);
    }
    this.review.hidden = !this.isStale;
    if (isPending && !this.isStale && this.why.textContent !== phrase(action.reason)) this.why.textContent = phrase(action.reason);
    if (action.quotas.length === this.shown.quotas.length) fill(this.quotas, action.quotas.map(quota));
    for (const [made, isUsable] of this.buttons) made.disabled = !isUsable();
    this.node.classList.toggle("ended", !isPending && !this.busy && this.buttons.every(([made]) => made.disabled));
    this.node.dataset.status = action.status;
    this.fit();
    if (this.box) {
      this.box.disabled = !this.isDecidable;
      if (this.box.disabled && this.box.checked) {
        this.box.checked = false;
        this.onSelect();
      }
    }
  }
}

// Cards in the order of their arrival. One that leaves its list stays, and shows what became of it.
export class Stack {
  node = part("stack");
  cards = new Map();

  constructor(options) {
    this.options = options;
  }

  async show(actions) {
    const listed = new Set(actions.map(({ id }) => id));
    for (const action of actions) {
      if (this.cards.has(action.id)) this.cards.get(action.id).update(action);
      else this.node.append(this.cards.set(action.id, new Card(action, this.options)).get(action.id).node);
    }
    const gone = [...this.cards.values()].filter((card) => !listed.has(card.now.id) && !card.erased);
    // One that has ended can still be undone or erased, so these take turns.
    const ended = gone.filter((card) => !card.isOpen).sort((a, b) => (a.readAt ?? 0) - (b.readAt ?? 0));
    await Promise.all([...gone.filter((card) => card.isOpen), ...ended.slice(0, RECHECKED)].map((card) => card.refresh()));
  }

  // Only the reader asks for this, since it moves the other cards.
  removeDecided() {
    for (const [id, card] of this.cards) {
      if (card.now.status === "pending" && !card.erased) continue;
      card.node.remove();
      this.cards.delete(id);
    }
  }
}
