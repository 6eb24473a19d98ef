// What the pages share. Text reaches a page only through `element`, and so is never read as HTML.
import { WORDS } from "./words.js";

export const $ = (id) => document.getElementById(id);
export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
export const { shops, people } = await (await fetch("api/directory")).json();

const userId = new URLSearchParams(location.search).get("as") ?? "";
export const user = Object.hasOwn(people, userId) ? people[userId] : null;
const shop = shops[user?.shop];
export const words = WORDS[shop?.language ?? "en"];

export function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const part = (className, ...children) => element("div", { className }, ...children);

export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString(shop.language, {
    month: "short", day: "numeric", hour: "numeric", minute: "2-digit",
  });

export const picture = (photo) =>
  element("img", { src: `data:${photo.mime_type};base64,${photo.base64}`, alt: words.photo });

export const bubble = ({ from, text, photos = [] }) =>
  part(`bubble ${from}`, ...photos.map(picture), text.trim());

export class Refusal extends Error {}

// With a body it is a POST. A busy thread is tried again for a while.
export async function request(path, body, signal) {
  for (let tries = 1; ; tries++) {
    const response = await fetch(`api/${path}`, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", "X-Stand-In-User": userId },
      body: body && JSON.stringify(body),
      signal,
    });
    if (response.ok) return response;
    if (response.status !== 409 || tries === 20) {
      const { detail } = await response.json().catch(() => ({}));
      throw new Refusal(typeof detail === "string" ? detail : response.statusText);
    }
    await sleep(500);
  }
}

export const api = async (path, body) => (await request(path, body)).json();

export function complain(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error instanceof Refusal ? error.message : words.offline;
}

export async function keepFresh(refresh) {
  for (;;) {
    try {
      await refresh();
      if ($("problem").textContent === words.offline) complain(null);
    } catch (error) {
      complain(error);
    }
    await sleep(1500);
  }
}

// False if nobody is signed in.
export function openPage() {
  if (!user) {
    location.replace("./");
    return false;
  }
  document.title = shop.name;
  document.documentElement.lang = shop.language;
  document.body.classList.add(user.shop);
  for (const each of document.querySelectorAll("[data-says]")) {
    each.textContent = words[each.dataset.says];
  }
  $("top").append(
    part("logo", [...shop.name][0]),
    element("b", {}, shop.name),
    part("who", `${user.name} · ${words[user.role]}`),
    element("a", { href: "./", className: "tag warn" }, words.switchUser),
  );
  return true;
}
