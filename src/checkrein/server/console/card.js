// One action, with the buttons that its reader may use.
//
// A card never moves, and never changes its values, under the pointer. `update` touches only parts
// whose size is fixed, and a decision always names the revision that was drawn.
import { actionPath, api } from "./api.js";
import { askToDecide, askToEdit, askToSettle, askToUndo, showConversation } from "./dialogs.js";
import { button, element, fill, link, number, part, revealed, when } from "./dom.js";
import { actionLink, labelOf, pair, person, session, tag, title } from "./parts.js";
import { label, phrase, words } from "./words.js";

const OPEN = ["pending", "approved", "started", "unknown"];

// The ids of the last few actions that were decided in this tab. They outlast a reload.
const memory = () => `checkrein.decided.${location.pathname}.${session.me.id}`;
export const decidedHere = () => JSON.parse(sessionStorage.getItem(memory()) ?? "[]");
export const remember = (ids) => sessionStorage.setItem(memory(), JSON.stringify([...new Set([...ids, ...decidedHere()])].slice(0, 5)));

function value(name, text, notes = []) {
  const made = pair(name, element("bdi", {}, revealed(text) || "—"), notes);
  made.classList.toggle("wide", text.length > 18);
  return made;
}

function argument(action, { name, text, origins }) {
  const sources = origins.map(({ value: target, origin }) =>
    part(
      origin ? "origin" : "origin strange",
      target !== text && `${revealed(target)}: `,
      origin ? words.from(phrase(origin)) : words.noOrigin,
    ),
  );
  return value(labelOf(action, name), text, sources);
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

function standing(action) {
  const { status, approver, settled_by, votes, quorum, approvers } = action;
  if (status === "pending") {
    return [quorum > 1 && words.votes(votes, quorum), !action.can.includes("decide") && words.waitsFor(approvers)];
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

  draw(action) {
    this.shown = this.now = action;
    const { status, reason, facts, result, expires } = action;
    const isPending = status === "pending";
    this.box = this.onSelect && element("input", { type: "checkbox", ariaLabel: `${words.select}: ${title(action)}`, onchange: this.onSelect });
    this.state = part("state");
    this.quotas = part("quotas", action.quotas.map(quota));
    this.notice = element("div", { className: "notice", role: "status", tabIndex: -1 });
    const times = [(action.undoes ? words.reverses : words.askedBy)(person(action), when(action.created)), isPending && expires && words.expires(when(expires))];
    const rows = [
      ...action.arguments.map((each) => argument(action, each)),
      ...Object.entries(facts ?? {}).map(([name, text]) => value(name, text)),
      result !== null && value(words.result, typeof result === "string" ? result : JSON.stringify(result)),
    ];
    const links = part(
      "links",
      !this.full && link(actionLink(action.id), words.details),
      session.me.has_chat && action.can.includes("read") && button(words.conversation, () => showConversation(action), "plain"),
    );
    this.node.ariaLabel = title(action);
    fill(
      this.node,
      element("header", {}, this.box, part("name", element("h3", {}, title(action)), part("small", times.filter(Boolean).join(" · "))), this.state),
      element("dl", {}, rows),
      facts === null && part("warning", words.noFacts),
      isPending && reason && part("why", element("b", {}, words.why), phrase(reason)),
      this.quotas,
      action.can.includes("settle") && OPEN.includes(status) && keyOf(action),
      element("footer", {}, this.notice, links, part("buttons", (this.buttons = this.makeButtons()).map(([made]) => made))),
    );
    this.update(action);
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
      may("decide") && [button(words.approve, () => this.decide({ approve: true }).catch(say), "primary"), () => decidable() && !this.now.votes.includes(session.me.id)],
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
    try {
      this.update(await api(actionPath(this.shown.id)));
    } catch (error) {
      if (error.code !== "not_found") throw error;
      this.erased = true;
      this.tell(words.erased);
    }
  }

  tell(problem) {
    this.problem = problem;
    this.update(this.now);
  }

  update(action) {
    if (action.updated < this.now.updated) return; // a slow answer must not replace a newer one
    if (action.status !== this.now.status) this.problem = null;
    this.now = action;
    const said = this.isStale ? words.changed : this.busy ? words.working : standing(action).filter(Boolean).join(" ");
    const seen = JSON.stringify([action.status, said, this.problem]);
    if (seen !== this.seen || !this.state.firstChild) {
      this.seen = seen;
      fill(this.state, tag(action.status));
      const review = this.isStale && button(words.review, () => ((this.problem = null), this.draw(this.now)), "plain");
      fill(this.notice, this.problem && element("span", { className: "problem" }, `${this.problem} `), said, " ", review);
    }
    if (action.quotas.length === this.shown.quotas.length) fill(this.quotas, action.quotas.map(quota));
    for (const [made, isUsable] of this.buttons) made.disabled = !isUsable();
    this.node.dataset.status = action.status;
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
    const gone = [...this.cards].filter(([id, card]) => !listed.has(id) && card.isOpen);
    await Promise.all(gone.map(([, card]) => card.refresh()));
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
