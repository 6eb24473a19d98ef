// Builds the page. Text reaches it only through `element`, and so is never read as HTML.
import { language, words } from "./words.js";

const present = (children) => children.flat().filter((each) => each || each === 0);

export function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...present(children));
  return made;
}

export const part = (className, ...children) => element("div", { className }, ...children);
export const fill = (parent, ...children) => parent.replaceChildren(...present(children));
export const link = (href, text, className = "") => element("a", { href, className }, text);
export const field = (text, input) => element("label", {}, element("span", {}, text), input);

// The second click of a double click is ignored: something else may be under the pointer by then.
export const button = (text, action, className = "") =>
  element("button", { type: "button", className, onclick: (e) => e.detail > 1 || action(e) }, text);

export const choice = (options, properties = {}) =>
  element("select", properties, options.map(([value, text]) => element("option", { value }, text)));

export function table(headings, rows, className = "") {
  const cell = (content, place) => {
    const made = element("td", {}, content);
    made.dataset.label = headings[place];
    return made;
  };
  const head = element("tr", {}, headings.map((text) => element("th", { scope: "col" }, text)));
  const body = element("tbody", {}, rows.map((row) => element("tr", {}, row.map(cell))));
  return element("table", { className }, element("thead", {}, head), body);
}

// Makes `nodes` the children, and leaves alone those that are in place, with their focus.
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, place) => {
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  });
}

// A decimal stays a string, so that no digit is rounded away.
export const number = (value) =>
  new Intl.NumberFormat(language, { minimumFractionDigits: value % 1 ? 2 : 0, maximumFractionDigits: 20 }).format(value);

// Shows the characters that are invisible, or that turn the order of the others round.
export const revealed = (text) =>
  text.replace(/(?![\n\t])[\p{Cf}\p{Cc}]/gu, (c) => `⟨U+${c.codePointAt(0).toString(16).toUpperCase()}⟩`);

// Opens a dialog. With `run`, it closes once that has worked, and shows the error if it has not.
export function dialog(title, content, { confirm, run, danger = false } = {}) {
  const problem = element("p", { className: "problem", role: "alert" });
  const close = button(run ? words.cancel : words.close, () => box.close());
  const go = run && element("button", { className: danger ? "danger solid" : "primary" }, confirm);
  const form = element("form", {}, element("h2", {}, title), part("content", content), problem, part("buttons", close, go));
  const box = element("dialog", { ariaLabel: title, onclose: () => box.remove() }, form);
  form.onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await run();
      box.close();
    } catch (error) {
      problem.textContent = error.message;
    }
    go.disabled = false;
  };
  document.body.append(box);
  box.showModal();
}
