import {
  $, api, bubble, complain, element, keepFresh, openPage, part, people, when, words,
} from "./shared.js";

const cards = new Map(); // by action id; a card is drawn once, so a half-typed reason stays
const decided = new Set();

async function refresh() {
  const { pending, tokens } = await api("inbox");
  for (const [id, card] of cards) {
    if (!decided.has(id) && !pending.some((each) => each.id === id)) {
      card.remove();
      cards.delete(id);
    }
  }
  for (const request of pending.filter(({ id }) => !cards.has(id))) {
    cards.set(request.id, $("requests").appendChild(requestCard(request)));
  }
  $("empty").hidden = cards.size > 0;
  $("spent").textContent = words.spent(tokens.spent.toLocaleString(), tokens.cap.toLocaleString());
  Object.assign($("meter"), { max: tokens.cap, value: tokens.spent });
}

function requestCard({ id, customer, order, reason, created, expires }) {
  const said = part("said");
  const background = element("details", {}, element("summary", {}, words.conversation), said);
  background.ontoggle = () => {
    if (!background.open || decided.has(id)) return;
    api(`inbox/${id}`).then((all) => said.replaceChildren(...all.map(bubble)), complain);
  };
  const times = [order.id, words.asked(people[customer].name, when(created))];
  return element(
    "article",
    { className: "card" },
    element("h2", {}, order.item, element("span", {}, order.price)),
    part("small", [...times, words.expires(when(expires))].join(" · ")),
    element("blockquote", {}, reason),
    background,
    controls(id, background),
  );
}

function controls(id, background) {
  const why = element("input", { placeholder: words.why, ariaLabel: words.why });
  const buttons = [
    element("button", { className: "danger", onclick: () => decide(false) }, words.reject),
    element("button", { className: "primary", onclick: () => decide(true) }, words.approve),
  ];
  const row = part("row", why, ...buttons);

  async function decide(approve) {
    decided.add(id);
    complain(null);
    row.replaceChildren(part("doing", words.working));
    try {
      const { status } = await api(`inbox/${id}`, { approve, reason: why.value });
      const outcome = approve ? (words.outcomes[status] ?? words.outcomes.other) : words.rejected;
      row.replaceChildren(part(`tag ${status === "done" ? "refunded" : "warn"}`, outcome));
      background.remove();
    } catch (error) {
      decided.delete(id);
      row.replaceChildren(why, ...buttons);
      complain(error);
    }
  }

  return row;
}

if (openPage()) keepFresh(refresh);
