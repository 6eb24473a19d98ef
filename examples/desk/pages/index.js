import { $, element, part, people, shops } from "./shared.js";
import { WORDS } from "./words.js";

function door([id, person]) {
  const page = person.role === "supervisor" ? "inbox" : "chat";
  const role = WORDS[shops[person.shop].language][person.role];
  const href = `${page}.html?${new URLSearchParams({ as: id })}`;
  return element("a", { href, className: "person" }, person.name, part("tag", role));
}

for (const shop of Object.values(shops)) {
  const doors = Object.entries(people).filter(([, person]) => person.shop === shop.id);
  const heading = element("h2", {}, part("logo", [...shop.name][0]), shop.name);
  const properties = { className: `card ${shop.id}`, lang: shop.language };
  $("shops").append(element("section", properties, heading, ...doors.map(door)));
}
