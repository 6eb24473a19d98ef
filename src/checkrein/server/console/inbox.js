// The actions that await a decision, and what became of the last few.
import { actionPath, api, collect, complain, keepFresh } from "./api.js";
import { decidedHere, remember, Stack } from "./card.js";
import { askToDecide } from "./dialogs.js";
import { button, element, fill, part } from "./dom.js";
import { empty, heading, line, panel } from "./parts.js";
import { words } from "./words.js";

const PAGE = 50;
const RECENT = 8;
const MOST = 200; // that the server decides at once
const DECIDED = Object.keys(words.statuses).filter((each) => each !== "pending").map((each) => `status=${each}`).join("&");

export function inbox(page, signal) {
  const stack = new Stack({ onSelect: drawBar });
  const cards = () => [...stack.cards.values()];
  const chosen = () => cards().filter((card) => card.box.checked);
  const all = element("input", { type: "checkbox", onchange: selectAll });
  const count = element("span", {});
  const together = [button(words.rejectSelected, () => decide(false), "danger"), button(words.approveSelected, () => decide(true), "primary")];
  const clear = button(words.clear, () => (stack.removeDecided(), drawBar()), "plain");
  const more = Object.assign(button(words.more, () => ((wanted += PAGE), refresh().catch(complain))), { hidden: true });
  const nothing = Object.assign(empty(words.emptyInbox), { hidden: true });
  const recent = part("lines");
  let [wanted, outcomes] = [PAGE, ""];

  function selectAll() {
    cards().filter((card) => card.isDecidable).forEach((card, place) => (card.box.checked = all.checked && place < MOST));
    drawBar();
  }

  function drawBar() {
    const { length } = chosen();
    count.textContent = length ? words.selected(length) : words.selectAll;
    all.checked = length > 0;
    [together[0].disabled, together[1].disabled] = [!length, !chosen().some((card) => card.isApprovable)];
    clear.disabled = cards().every((card) => card.now.status === "pending" && !card.erased);
  }

  function decide(approve) {
    const actions = chosen().filter((card) => !approve || card.isApprovable).map((card) => card.shown);
    const revisions = Object.fromEntries(actions.map(({ id, revision }) => [id, revision]));
    askToDecide(actions, approve, async (reason) => {
      remember(Object.keys(revisions));
      for (const action of await api("decisions", { approve, reason, revisions })) {
        const card = stack.cards.get(action.id);
        card.box.checked = false;
        card.update(action);
      }
      drawBar();
    });
  }

  // The reader's own decisions come first, however long ago their actions were asked for.
  async function lastOutcomes() {
    const { items } = await api(`actions?order=newest&limit=${RECENT}&${DECIDED}`);
    const read = (id) => items.find((each) => each.id === id) ?? api(actionPath(id)).catch(() => null);
    const own = (await Promise.all(decidedHere().map(read))).filter((each) => each && each.status !== "pending");
    return [...new Set([...own, ...items])].slice(0, RECENT);
  }

  async function refresh() {
    const [pending, decided] = await Promise.all([collect("actions?status=pending", wanted), lastOutcomes()]);
    await stack.show(pending.items);
    more.hidden = !pending.next;
    nothing.hidden = stack.cards.size > 0;
    drawBar();
    if (outcomes !== (outcomes = JSON.stringify(decided))) {
      fill(recent, decided.length ? decided.map((each) => line(each)) : part("small", words.none));
    }
  }

  const bar = part("bar", element("label", { className: "check" }, all, count), clear, part("buttons", together));
  drawBar();
  fill(page, heading("inbox"), part("columns", part("", bar, stack.node, nothing, more), panel(words.recent, recent)));
  keepFresh(refresh, signal);
}
