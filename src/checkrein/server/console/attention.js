// Unknown outcomes, and tasks that have stalled or failed.
import { api, collect, complain, keepFresh, threadPath } from "./api.js";
import { Stack } from "./card.js";
import { button, element, fill, link, part } from "./dom.js";
import { empty, heading, person, section, session, tag, threadLink } from "./parts.js";
import { phrase, when, words } from "./words.js";

const PAGE = 50;

function taskRow(task) {
  const [state, detail] = [part("state"), part("small detail")];
  const retry = button(words.retry, () => {
    retry.disabled = true;
    fill(state, tag("started", words.retrying));
    // Its row is drawn afresh after a while, even if nothing has come of this.
    api(`${threadPath(task.thread_id)}/resume`, {}).catch(complain).then(() => setTimeout(() => (seen = null), 5000));
  });
  const name = session.me.has_chat ? link(threadLink(task.thread_id)) : element("b", {});
  let seen = null;
  function update(now) {
    if (seen === (seen = now?.updated ?? "gone")) return;
    fill(state, now ? tag("unknown", words.stops[now.stop ?? "stalled"]) : tag("done", words.cleared));
    retry.disabled = !now;
    // A task also leaves the list when its user is erased, so its row then names nobody.
    name.textContent = now ? person(now) : words.thread;
    if (now) detail.textContent = `${when(now.updated)} · ${phrase(now.detail) || now.thread_id}`;
  }
  return { node: part("task", part("", name, detail), state, task.can_retry ? retry : part("small", words.leftToApp)), update };
}

export function attention(page, signal) {
  const [stack, rows, tasks] = [new Stack(), new Map(), part("tasks")];
  const notes = [words.noUnknowns, words.noStalled].map((text) => Object.assign(empty(text), { hidden: true }));
  const mores = notes.map(() => Object.assign(button(words.more, () => ((wanted += PAGE), refresh().catch(complain))), { hidden: true }));
  let wanted = PAGE;

  async function refresh() {
    const [unsettled, stalled] = await Promise.all([collect("unsettled", wanted), collect("stalled", wanted)]);
    await stack.show(unsettled.items);
    for (const task of stalled.items.filter(({ id }) => !rows.has(id))) tasks.append(rows.set(task.id, taskRow(task)).get(task.id).node);
    for (const [id, row] of rows) row.update(stalled.items.find((each) => each.id === id));
    [notes[0].hidden, notes[1].hidden] = [stack.cards.size > 0, rows.size > 0];
    [mores[0].hidden, mores[1].hidden] = [!unsettled.next, !stalled.next];
  }

  const halves = [section(words.unknowns, stack.node, notes[0], mores[0]), section(words.stalled, tasks, notes[1], mores[1])];
  fill(page, heading("attention"), part("columns even", halves));
  keepFresh(refresh, signal);
}
