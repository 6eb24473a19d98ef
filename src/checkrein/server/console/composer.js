// The box in which a message is written. Each thread keeps its own draft.
import { button, element, fill, number, part } from "./dom.js";
import { words } from "./words.js";

const LONGEST = 20_000; // characters, as on the server
const LARGEST = 10_000_000; // bytes of one file

const read = (file) =>
  new Promise((done, fail) => {
    const reader = Object.assign(new FileReader(), { onerror: () => fail(reader.error) });
    reader.onload = () => done({ base64: reader.result.split(",").at(-1), mime_type: file.type || "application/octet-stream", filename: file.name.slice(-200) });
    reader.readAsDataURL(file);
  });

export class Composer {
  drafts = new Map();

  constructor({ send, stop, accept = "" }) {
    this.text = element("textarea", { rows: 2, placeholder: words.placeholder, ariaLabel: words.placeholder });
    this.files = part("files");
    this.problem = element("p", { className: "problem", role: "alert" });
    // Stop and Send each keep their own place, so that a second click never hits the other.
    this.stop = button(words.stop, stop, "danger");
    this.send = element("button", { className: "primary" }, words.send);
    const picker = element("input", { type: "file", accept, multiple: true, hidden: true, onchange: () => this.attach(picker) });
    const buttons = part("buttons", picker, button(words.attach, () => picker.click(), "plain"), this.stop, this.send);
    this.node = element("form", { className: "composer" }, this.problem, this.files, this.text, buttons);
    this.text.oninput = () => ((this.draft.text = this.text.value), (this.problem.textContent = ""));
    this.text.onkeydown = (event) => {
      // While Chinese is being composed, Enter belongs to the input method.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.node.requestSubmit();
    };
    this.node.onsubmit = (event) => {
      event.preventDefault();
      const { text, attachments } = this.draft;
      if (this.send.disabled || !(text.trim() || attachments.length)) return;
      if ([...text].length > LONGEST) return void (this.problem.textContent = words.tooLong(number(LONGEST)));
      Object.assign(this.draft, { text: "", attachments: [] });
      this.draw();
      send(text, attachments);
    };
  }

  open(thread) {
    if (!this.drafts.has(thread)) this.drafts.set(thread, { text: "", attachments: [] });
    this.draft = this.drafts.get(thread);
    this.draw();
  }

  async attach(picker) {
    const [files, draft] = [[...picker.files], this.draft];
    picker.value = "";
    if (files.some((file) => file.size > LARGEST)) return void (this.problem.textContent = words.problems.too_large);
    draft.attachments.push(...(await Promise.all(files.map(read))));
    this.draw();
  }

  draw() {
    const { text, attachments } = this.draft;
    const remove = (place) => () => (attachments.splice(place, 1), this.draw());
    this.text.value = text;
    this.problem.textContent = "";
    fill(this.files, attachments.map((file, place) => part("chip", file.filename, button(words.remove, remove(place), "plain"))));
  }
}
