// The page keeps nothing: it draws what the server has, and listens while a task runs.
import {
  $, api, bubble, complain, element, keepFresh, openPage, part, picture, request, user, when, words,
} from "./shared.js";

const EXPECTED = ["answered", "awaiting_approval", "awaiting_result"];

const threadInAddress = () => decodeURIComponent(location.hash.slice(1)) || crypto.randomUUID();

let thread = threadInAddress();
let overview = { threads: [], orders: {}, pending: [] };
let messages = []; // each is drawn once, since it may hold a large photo
let live = null; // the task that is being listened to, with the text of each of its steps
let draft = { id: crypto.randomUUID(), photo: null };
let sending = null; // the message that is on its way
let refreshing = Promise.resolve();
let seen = "";

const path = (id = thread) => `threads/${encodeURIComponent(id)}`;
const current = () => overview.threads.find((each) => each.id === thread);

// One at a time, so that an older answer never replaces a newer one.
const refresh = () => (refreshing = refreshing.catch(() => {}).then(load));

async function load() {
  const [asked, fresh] = [thread, await api("overview")];
  const state = JSON.stringify([asked, fresh]);
  if (state !== seen) {
    const said = fresh.threads.some((each) => each.id === asked) ? await api(path(asked)) : [];
    if (asked !== thread) return;
    [overview, seen] = [fresh, state];
    messages = said.map((each) => ({ ...each, node: bubble(each) }));
    if (live && (live.task !== current()?.task || current().stop)) stopListening();
    drawLists();
    drawChat();
  }
  if (current() && !current().stop && !live?.open) listen(current().task);
}

async function listen(task) {
  const mine = { task, steps: new Map(), doing: words.thinking, open: true };
  mine.leave = new AbortController();
  live = mine;
  drawChat();
  try {
    const response = await request(`${path()}/events`, undefined, mine.leave.signal);
    let rest = "";
    for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
      const lines = (rest + piece).split("\n");
      rest = lines.pop();
      for (const line of lines) hear(mine, JSON.parse(line));
      drawChat();
    }
    await refresh();
  } catch (error) {
    if (!mine.leave.signal.aborted) complain(error);
  }
  mine.open = false;
}

function hear(task, { type, step, text, retract, tool }) {
  if (type === "text") task.steps.set(step, retract ? "" : (task.steps.get(step) ?? "") + text);
  if (type === "call") task.doing = words.tools[tool] ?? words.thinking;
  else task.doing = type === "result" || retract ? words.thinking : "";
}

function stopListening() {
  live?.leave.abort();
  live = null;
}

function drawChat() {
  // A task's events start from its beginning, so they take the place of its stored replies.
  const heard = [...(live?.steps.values() ?? [])].filter((text) => text.trim());
  const stored = messages.filter((m) => !(heard.length && m.from === "ai" && m.task === live.task));
  const stop = current()?.stop;
  const doing = sending ? words.thinking : live?.doing;
  const shown = [
    ...stored.map((each) => each.node),
    ...heard.map((text) => bubble({ from: "ai", text })),
    ...overview.pending.filter((each) => each.thread === thread).map(requestCard),
    sending && sending.after === current()?.task && bubble(sending),
    doing && part("doing", doing),
    !sending && stop && !EXPECTED.includes(stop)
      && part("note", words.stops[stop] ?? words.stops.other),
  ].filter(Boolean);
  $("messages").replaceChildren(...(shown.length ? shown : [welcome()]));
  if (sending) $("scroller").scrollTop = 0;
  $("stop").hidden = !live;
  $("send").hidden = Boolean(live);
  $("send").disabled = $("text").readOnly = Boolean(sending);
}

const requestCard = ({ order }) =>
  part(
    "card request",
    part("tag warn", words.requested),
    element("b", {}, `${order.item} · ${order.price}`),
    part("small", words.waitsForSupervisor),
  );

const welcome = () =>
  part(
    "welcome",
    element("h1", {}, words.hello(user.name)),
    ...words.starters.map((text) => element("button", { onclick: () => send(text) }, text)),
  );

function drawLists() {
  const link = ({ id, title, updated }) =>
    element(
      "a",
      { href: `#${id}`, className: "thread", ariaCurrent: id === thread ? "page" : null },
      part("title", title || words.photo),
      part("small", when(updated)),
    );
  const order = ({ id, item, price, status }) =>
    part(
      "card order",
      element("b", {}, item),
      part("small", `${id} · ${price}`),
      overview.pending.some((each) => each.order.id === id)
        ? part("tag warn", words.requested)
        : part(`tag ${status}`, words.statuses[status]),
    );
  $("threads").replaceChildren(...overview.threads.map(link));
  $("orders").replaceChildren(...Object.values(overview.orders).map(order));
}

async function send(text) {
  if (sending || live || !(text.trim() || draft.photo)) return;
  const photos = draft.photo ? [draft.photo] : [];
  sending = { from: "human", text, photos, after: current()?.task };
  history.replaceState(null, "", `#${thread}`);
  complain(null);
  drawChat();
  try {
    await api(path(), { ...draft, text });
    $("text").value = "";
    setPhoto(null);
    await refresh();
  } catch (error) {
    complain(error);
  }
  sending = null;
  drawChat();
}

function setPhoto(photo) {
  draft = { id: crypto.randomUUID(), photo };
  const remove = { type: "button", className: "quiet", onclick: () => setPhoto(null) };
  const preview = photo ? [picture(photo), element("button", remove, words.removePhoto)] : [];
  $("preview").replaceChildren(...preview);
  $("preview").hidden = !photo;
  $("file").value = "";
}

function choosePhoto() {
  const [file] = $("file").files;
  const reader = new FileReader();
  reader.onload = () => setPhoto({ base64: reader.result.split(",")[1], mime_type: file.type });
  if (file) reader.readAsDataURL(file);
}

function openThread() {
  thread = threadInAddress();
  [messages, seen] = [[], ""];
  stopListening();
  complain(null);
  drawChat();
  refresh().catch(complain);
}

if (openPage()) {
  $("text").placeholder = $("text").ariaLabel = words.placeholder;
  $("text").oninput = () => (draft.id = crypto.randomUUID());
  $("text").onkeydown = (event) => {
    // While Chinese is being composed, Enter belongs to the input method.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send($("text").value);
  };
  $("composer").onsubmit = (event) => {
    event.preventDefault();
    send($("text").value);
  };
  $("stop").onclick = () => api(`${path()}/stop`, {}).then(refresh).catch(complain);
  $("attach").onclick = () => $("file").click();
  $("file").onchange = choosePhoto;
  $("new").onclick = () => (location.hash = crypto.randomUUID());
  window.onhashchange = openThread;
  keepFresh(refresh);
}
