// Exports or erases all that is stored about one person.
import { api } from "./api.js";
import { button, dialog, element, field, fill, part } from "./dom.js";
import { heading, pair, panel, session } from "./parts.js";
import { phrase, words } from "./words.js";

function download(name, data) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(data, null, 2)], { type: "application/json" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function receiptOf({ kept, ...counts }) {
  const rows = Object.entries(counts).map(([name, count]) => pair(words.counts[name] ?? name, count));
  const rest = Object.assign(pair(words.counts.kept, kept.map((each) => part("", phrase(each)))), { className: "wide" });
  return panel(words.receipt, element("dl", {}, rows, rest));
}

export function people(page) {
  const id = element("input", { required: true, maxLength: 256 });
  const tenant = session.me.runs_installation && element("input", { maxLength: 256 });
  const outcome = element("div", { role: "status" });
  const who = () => ({ id: id.value, tenant: tenant.value || null });
  const checked = (action) => () => form.reportValidity() && action();

  const exportData = () =>
    api("people/export", who()).then((data) => download("personal-data.json", data), (error) => fill(outcome, part("problem", error.message)));

  function erase() {
    const again = element("input", { required: true });
    const run = async () => {
      if (again.value !== id.value) throw new Error(words.idsDiffer);
      fill(outcome, receiptOf(await api("people/erasure", who())));
    };
    dialog(words.erase, [element("p", { className: "help" }, words.eraseHelp(id.value)), field(words.typeId, again)], { confirm: words.erase, danger: true, run });
  }

  const form = element(
    "form",
    { className: "panel filters", onsubmit: (event) => event.preventDefault() },
    field(words.personId, id),
    tenant && field(words.groups.tenant, tenant),
    button(words.exportData, checked(exportData)),
    button(`${words.erase}…`, checked(erase), "danger"),
  );
  fill(page, heading("people"), form, outcome);
}
