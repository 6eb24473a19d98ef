// The pieces from which every page draws an action.
import { address } from "./api.js";
import { element, link, part, revealed } from "./dom.js";
import { label, words } from "./words.js";

export const session = { me: null }; // who is signed in. It is set before any page opens

export const actionLink = (id) => `#/actions/${encodeURIComponent(id)}`;
export const threadLink = (id) => `#/threads/${encodeURIComponent(id)}`;
export const tag = (status, text = words.statuses[status]) => element("span", { className: `tag ${status}` }, text);
export const empty = (text) => element("p", { className: "empty" }, text);
export const section = (heading, ...content) => element("section", {}, element("h2", {}, heading), ...content);
export const panel = (heading, ...content) => Object.assign(section(heading, ...content), { className: "panel" });

export const heading = (page, ...tools) =>
  part("heading", part("", element("h1", {}, words.pages[page]), element("p", {}, words.leads[page])), ...tools);

export const title = ({ tool, undoes }) => (undoes ? words.undoOf(label(tool.split(":").at(-1))) : label(tool));
export const summary = (action) => action.arguments.map((each) => revealed(each.text)).filter(Boolean).join(" · ");

export function person({ user, tenant }) {
  const name = revealed(user) || words.nobody;
  return session.me.runs_installation && tenant !== null ? `${name} (${tenant})` : name;
}

export const schemaOf = (action, name) => session.me.tools[action.tool]?.arguments.properties?.[name] ?? {};
export const labelOf = (action, name) => schemaOf(action, name).title ?? label(name);

export const pair = (name, ...value) => part("pair", element("dt", {}, name), element("dd", {}, ...value));

// One line about an action, for lists. In a dialog it is `whole`, and no link.
export const line = (action, whole = false) =>
  part(
    whole ? "line whole" : "line",
    part("top", whole ? element("b", {}, title(action)) : link(actionLink(action.id), title(action)), tag(action.status)),
    part("small", `${person(action)} · ${summary(action)}`),
  );

// `files` is the path under which the message's attachments are.
export function bubble({ role, text, attachments = [] }, files = "") {
  const shown = attachments.map(({ number, mime_type, filename, base64 }) => {
    const href = base64 ? `data:${mime_type};base64,${base64}` : address(`${files}/attachments/${number}`);
    const name = filename ?? words.photo;
    if (/^image\/(png|jpeg|gif|webp)$/.test(mime_type)) return element("img", { src: href, alt: name });
    return part("file", base64 ? name : link(href, name));
  });
  return part(`bubble ${role}`, shown, text.trim());
}
