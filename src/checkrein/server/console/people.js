// Exports or erases all that is stored about one person.
import { api } from "./api.js";
import { button, dialog, element, field, fill, part } from "./dom.js";
import { heading, pair, panel, session } from "./parts.js";
import { label, words } from "./words.js";

function download(name, data) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(data, null, 2)], { type: "application/json" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const inWords = (value) =>
  value && typeof value === "object"
    ? Object.entries(value).map(([name, each]) => part("", !Array.isArray(value) && `${label(name)}: `, inWords(each)))
    : String(value ?? "—");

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
      const receipt = await api("people/erasure", who());
      fill(outcome, panel(words.receipt, element("dl", {}, Object.entries(receipt).map(([name, value]) => pair(label(name), inWords(value))))));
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
