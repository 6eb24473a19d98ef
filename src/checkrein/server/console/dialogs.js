// What a person is asked before a rejection, an edit, a settlement or an undo.
import { actionPath, api } from "./api.js";
import { choice, dialog, element, field, fill, part } from "./dom.js";
import { bubble, empty, labelOf, line, schemaOf, title } from "./parts.js";
import { phrase, words } from "./words.js";

const help = (text) => element("p", { className: "help" }, text);
const reasonBox = () => element("textarea", { rows: 2, maxLength: 1000 });

export function askToDecide(actions, approve, decide) {
  const why = reasonBox();
  const heading = words.decideMany(actions.length, approve);
  const content = [...actions.map((each) => line(each, true)), field(approve ? words.reason : words.reasonIsTold, why)];
  dialog(heading, content, { confirm: approve ? words.approve : words.reject, danger: !approve, run: () => decide(why.value) });
}

// Returns the input for one argument, and a function that reads its value.
function editor(action, { name, text }) {
  const [value, schema] = [action.args[name], schemaOf(action, name)];
  const options = typeof value === "boolean" ? [true, false] : schema.enum;
  if (options?.includes(value)) {
    const input = choice(options.map((each, place) => [place, String(each)]));
    input.value = options.indexOf(value);
    return [input, () => options[input.value]];
  }
  const isNested = typeof value === "object" && value !== null;
  const input = element(isNested || text.length > 60 || text.includes("\n") ? "textarea" : "input", { value: text });
  const read = () => {
    if (typeof value === "string") return input.value;
    try {
      // A number keeps its digits as they were typed, where the browser can do that.
      return JSON.parse(input.value, (_, v, found) => (typeof v === "number" && JSON.rawJSON ? JSON.rawJSON(found.source) : v));
    } catch {
      if (isNested) throw new Error(words.notJson(labelOf(action, name)));
      return input.value;
    }
  };
  return [input, read];
}

export function askToEdit(action, decide) {
  const editors = action.arguments.map((each) => {
    const [input, read] = editor(action, each);
    return { name: each.name, input, read, before: input.value };
  });
  const fields = editors.map(({ name, input }) => field(labelOf(action, name), input));
  const run = () => {
    const changed = editors.filter(({ input, before }) => input.value !== before);
    return decide(changed.length ? Object.fromEntries(changed.map(({ name, read }) => [name, read()])) : null);
  };
  dialog(`${words.edit}: ${title(action)}`, [...fields, help(words.editHelp)], { confirm: words.saveEdit, run });
}

export function askToSettle(action, done, settled) {
  const result = element("input", { maxLength: 1000 });
  const next = choice([["", ""], ["retry", words.retryIt], ["drop", words.dropIt]], { required: true });
  const question = done ? field(words.reference, result) : field(words.next, next);
  const run = async () => {
    const body = done ? { done, result: result.value || null } : { done, retry: next.value === "retry" };
    settled(await api(`${actionPath(action.id)}/settlement`, { ...body, revision: action.revision }));
  };
  const content = [line(action, true), help(done ? words.happenedHelp : words.didNotHelp), question];
  dialog(done ? words.happened : words.didNotHappen, content, { confirm: words.record, run });
}

export async function askToUndo(action, undone) {
  const { task_actions } = await api(`${actionPath(action.id)}/story`);
  const done = task_actions.filter((each) => each.status === "done").reverse();
  const run = async () => {
    const writes = await api(`${actionPath(action.id)}/undo`, {});
    dialog(words.undoReport, writes.flatMap((each) => [line(each, true), help(phrase(each.reason))]));
    undone();
  };
  dialog(words.undo, [help(words.undoHelp), ...done.map((each) => line(each, true))], { confirm: words.undo, danger: true, run });
}

export function showConversation(action) {
  const said = part("said", words.loading);
  dialog(words.conversation, said);
  api(`${actionPath(action.id)}/conversation`).then(
    (all) => fill(said, all.length ? all.map((each) => bubble(each, actionPath(action.id))) : empty(words.noConversation)),
    (error) => fill(said, error.message),
  );
}
