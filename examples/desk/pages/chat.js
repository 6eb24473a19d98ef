// The customer's page: the console's chat, with the shop's own cards for orders and refunds.
import { WORDS } from "./words.js";

const { shops, people } = await (await fetch("directory")).json();
const userId = new URLSearchParams(location.search).get("as") ?? "";
const user = Object.hasOwn(people, userId) ? people[userId] : {};
if (shops[user.shop]) await open(shops[user.shop]);
else location.replace("./");

async function open(shop) {
  const words = WORDS[shop.language];
  document.title = shop.name;
  document.documentElement.lang = shop.language; // before the console's files, which follow it
  document.body.classList.add(shop.id);
  const files = ["api", "chat", "dom"].map((name) => import(`./as/${userId}/console/${name}.js`));
  const [{ actionPath, api, complain }, { Chat, newId, ThreadList }, { button, element, fill, link, part }] = await Promise.all(files);

  let orders = await api("orders");
  const [threads, orderList] = [new ThreadList((id) => `#${encodeURIComponent(id)}`), part("orders")];

  // The outcome is the stored action's, whatever the model says about it.
  function refundCard({ id, args, status, reason, will_retry, undoes, can }) {
    const name = (undoes ? args.args : args).order;
    const [tag, text] = (undoes ? words.reversal : words.refund[will_retry ? "approved" : status]) ?? [status];
    if (undoes && status !== "done") return null;
    const withdraw = () => api(`${actionPath(id)}/withdrawal`, {}).catch(complain);
    return part(
      "box request",
      part(`tag ${status}`, tag),
      element("b", {}, orders[name] ? `${orders[name].item} · ${orders[name].price}` : name),
      part("small", text, status === "rejected" && reason),
      can.includes("withdraw") && button(words.withdraw, withdraw, "plain"),
    );
  }

  const orderCard = ({ id, item, price, status }) =>
    part("box order", element("b", {}, item), part("small", `${id} · ${price}`), part(status === "refunded" ? "tag done" : "tag", words.statuses[status]));

  let refreshing = null;
  function refresh() {
    refreshing ??= setTimeout(async () => {
      refreshing = null;
      await Promise.all([api("orders"), threads.load()]).then(([fresh]) => (orders = fresh), complain);
      fill(orderList, Object.values(orders).map(orderCard));
    }, 100);
  }

  const chat = new Chat({ card: refundCard, onChange: refresh, welcome: words.hello(user.name), starters: words.starters, accept: "image/*" });

  function openThread() {
    if (!location.hash) history.replaceState(null, "", `#${newId()}`);
    const thread = decodeURIComponent(location.hash.slice(1));
    chat.open(thread);
    threads.show(thread);
  }

  document.body.append(
    element("header", {}, part("logo", [...shop.name][0]), element("b", {}, shop.name), part("who", user.name), link("./", words.switchUser, "tag pending")),
    element("nav", {}, button(words.newThread, () => (location.hash = newId())), threads.node),
    element("main", {}, chat.node),
    element("aside", {}, element("h2", {}, words.orders), orderList),
  );
  addEventListener("hashchange", openThread);
  openThread();
  refresh();
}
