// A conversation. It draws what the server has stored, so an outcome never rests on a model's words.
import { address, api, complain, sleep, threadPath } from "./api.js";
import { Composer } from "./composer.js";
import { arrange, button, element, part } from "./dom.js";
import { bubble } from "./parts.js";
import { words } from "./words.js";

const SLOW = 30_000; // milliseconds of silence, after which the reader is told
const EXPECTED = ["answered", "awaiting_approval", "awaiting_result", "superseded"];

export const newId = () => [...crypto.getRandomValues(new Uint8Array(12))].map((n) => n.toString(16).padStart(2, "0")).join("");

export class Chat {
  outboxes = new Map(); // by thread: the messages that the server has not shown yet

  // `card(action)` returns an action's node. `onChange` is called when a task starts or stops.
  constructor({ card, onChange = () => {}, welcome = words.welcome, starters = [], accept, readOnly = false }) {
    Object.assign(this, { card, onChange });
    const stop = () => api(`${threadPath(this.thread)}/stop`, {}).catch(complain);
    this.composer = new Composer({ send: (...message) => this.send(...message), stop, accept });
    this.list = element("div", { className: "said", role: "log" });
    this.scroller = element("div", { className: "scroller", tabIndex: 0 }, this.list);
    this.welcome = part("welcome", element("h2", {}, welcome), starters.map((text) => button(text, () => this.send(text, []))));
    this.node = part("chat", this.scroller, !readOnly && this.composer.node);
  }

  open(thread, { isNew = false } = {}) {
    this.close();
    Object.assign(this, { thread, messages: new Map(), actions: new Map(), nodes: new Map(), state: null, draft: "", isEmpty: isNew });
    if (!this.outboxes.has(thread)) this.outboxes.set(thread, new Set());
    this.composer.open(thread);
    if (!isNew) this.listen();
    this.draw();
  }

  close() {
    this.source?.close();
    this.source = null;
    clearTimeout(this.timer);
  }

  listen() {
    const source = (this.source = new EventSource(address(`${threadPath(this.thread)}/events?follow=true`)));
    const on = (name, take) =>
      source.addEventListener(name, ({ data }) => {
        take(JSON.parse(data));
        clearTimeout(this.timer);
        this.timer = setTimeout(() => ((this.isSlow = true), this.draw()), SLOW);
        this.isSlow = false;
        this.frame ??= requestAnimationFrame(() => ((this.frame = null), this.draw()));
      });
    on("reset", () => this.messages.clear());
    on("message", (message) => this.messages.set(message.id, message));
    on("action", (action) => (this.actions.set(action.id, action), this.onChange()));
    on("text", ({ text, append }) => (this.draft = (append ? this.draft : "") + text));
    on("state", (state) => {
      if (state.stop !== this.state?.stop) this.onChange();
      this.state = state;
    });
    source.onopen = () => complain(null);
    source.onerror = async () => {
      this.draft = "";
      // The browser reconnects by itself, unless the server has refused.
      const error = await api(`${threadPath(this.thread)}?limit=1`).then(() => null, (refusal) => refusal);
      if (source !== this.source) return;
      if (error?.code === "not_found") return this.open(this.thread, { isNew: true });
      complain(error);
      await sleep(2000);
      if (source === this.source && source.readyState === EventSource.CLOSED) this.listen();
    };
  }

  send(text, attachments) {
    const letter = { body: { text, attachments, request_id: newId() }, known: new Set(this.messages.keys()) };
    this.outboxes.get(this.thread).add(letter);
    this.post(this.thread, letter);
  }

  // A letter keeps its request id, so the server takes it once however often it is sent.
  async post(thread, letter) {
    letter.error = null;
    this.draw();
    this.scroller.scrollTop = 0;
    const body = { ...letter.body, timezone: Intl.DateTimeFormat().resolvedOptions().timeZone };
    for (let tries = 1; ; tries++) {
      const error = await api(`${threadPath(thread)}/messages`, body).then(() => null, (refusal) => refusal);
      if (error?.code !== "busy" || tries === 20) {
        letter.error = error;
        break;
      }
      await sleep(500);
    }
    if (thread !== this.thread) return;
    if (!letter.error && !this.source) this.listen();
    this.draw();
  }

  // Returns the node that was drawn for this key and data before, or else a new one.
  kept(key, data, make) {
    const seen = JSON.stringify(data);
    if (this.nodes.get(key)?.seen !== seen) this.nodes.set(key, { seen, node: make() });
    return this.nodes.get(key).node;
  }

  note({ id, stop }, acted) {
    if (!stop || EXPECTED.includes(stop)) return null;
    const isFailure = !words.notes[stop] || stop === "spend_cap";
    const text = [words.notes[stop] ?? (!acted && words.notes.other), acted && isFailure && words.notes.acted].filter(Boolean).join(" ");
    return this.kept(`note:${id}`, text, () => part("note", text));
  }

  // A task's actions follow its first run of messages, and its note follows its last message.
  stored() {
    const messages = [...this.messages.values()];
    const rows = messages.map((each) => [this.kept(each.id, each, () => bubble(each, threadPath(this.thread)))]);
    const actions = [...this.actions.values()].sort((a, b) => a.created - b.created);
    let last = -1;
    const before = [];
    for (const task of this.state?.tasks ?? []) {
      const isOwn = (message) => message?.task_id === task.id;
      const own = actions.filter((action) => action.task_id === task.id);
      const first = messages.findIndex((each, place) => isOwn(each) && !isOwn(messages[place + 1]));
      const end = messages.findLastIndex(isOwn);
      last = Math.max(last, end);
      const asked = own.length && first >= 0 ? Math.max(messages.findIndex(isOwn), messages.slice(0, first + 1).findLastIndex((each) => each.role === "user")) : last;
      (rows[asked] ?? before).push(...own.map((action) => this.kept(`action:${action.id}`, action, () => this.card(action))));
      if (end >= 0) rows[end].push(this.note(task, own.length > 0));
    }
    return [...before, ...rows.flat()];
  }

  unsent() {
    const [thread, outbox] = [this.thread, this.outboxes.get(this.thread)];
    const said = [...this.messages.values()].filter((each) => each.role === "user");
    return [...outbox].flatMap((letter) => {
      const { request_id, text, attachments } = letter.body;
      if (said.some((each) => !letter.known.has(each.id) && each.text.trim() === text.trim())) return outbox.delete(letter), [];
      const discard = () => (outbox.delete(letter), this.draw());
      const failure = () =>
        element("div", { className: "unsent problem", role: "alert" }, `${words.notSent} ${letter.error.message} `,
          button(words.sendAgain, () => this.post(thread, letter), "plain"), button(words.discard, discard, "plain"));
      return [
        this.kept(request_id, null, () => bubble({ role: "user", text, attachments })),
        letter.error && this.kept(`failure:${request_id}`, letter.error.message, failure),
      ];
    });
  }

  draw() {
    const nodes = [...this.stored(), ...this.unsent()];
    const isSending = [...this.outboxes.get(this.thread)].some((letter) => !letter.error);
    const isRunning = Boolean(this.state && !this.state.stop);
    const newest = [...this.messages.values()].at(-1);
    const isStored = newest?.role === "assistant" && newest.text.trim().startsWith(this.draft.trim());
    const draft = isRunning && !isStored && this.draft.trim();
    const doing = this.state?.progress?.text || (isRunning && this.isSlow ? words.slow : (isSending || (isRunning && !draft)) && words.thinking);
    if (draft) nodes.push(this.kept("draft", draft, () => Object.assign(bubble({ role: "assistant", text: draft }), { ariaHidden: "true" })));
    if (doing) nodes.push(this.kept("doing", doing, () => part("doing", doing)));
    const shown = nodes.filter(Boolean);
    arrange(this.list, shown.length || !this.isEmpty ? shown : [this.welcome]);
    this.composer.stop.disabled = !isRunning;
    this.composer.send.disabled = isRunning || isSending;
  }
}

// The user's conversations, newest first. `href(id)` says where each one opens.
export class ThreadList {
  node = part("threads");
  items = [];

  constructor(href) {
    this.href = href;
  }

  async load(after = null) {
    const page = await api(`threads?${new URLSearchParams(after ? { after } : {})}`);
    const others = this.items.filter(({ id }) => !page.items.some((each) => each.id === id));
    if (after || !others.length) this.next = page.next;
    this.items = after ? [...others, ...page.items] : [...page.items, ...others];
    this.show(this.current);
  }

  show(current) {
    this.current = current;
    const links = this.items.map(({ id, title }) => element("a", { href: this.href(id), ariaCurrent: id === current ? "page" : null }, title || words.photo));
    const more = this.next ? [button(words.more, () => this.load(this.next).catch(complain), "plain")] : [];
    this.node.replaceChildren(...links, ...more);
  }
}
