import { element, part } from "./as/anyone/console/dom.js";
import { WORDS } from "./words.js";

const { shops, people } = await (await fetch("directory")).json();

// An alert's link names a page of the console after its #, which is kept through the sign-in.
function door([id, { name, roles, shop }]) {
  const { language } = shops[shop] ?? { language: "en" };
  const href = roles.includes("customer") ? `chat.html?as=${id}` : `as/${id}/console/${location.hash}`;
  const onclick = () => localStorage.setItem("checkrein.language", language);
  return element("a", { href, onclick, className: "person" }, name, part("tag", roles.map((role) => WORDS[language][role]).join(" · ")));
}

for (const { id, name, language } of [...Object.values(shops), { name: "Both shops", language: "en" }]) {
  const doors = Object.entries(people).filter(([, person]) => person.shop === id).map(door);
  const heading = element("h2", {}, part("logo", [...name][0]), name);
  document.getElementById("shops").append(element("section", { className: `box ${id ?? ""}`, lang: language }, heading, doors));
}
