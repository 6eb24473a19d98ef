// The figures of a period, and the kill switch.
import { api, complain, keepFresh } from "./api.js";
import { button, choice, dialog, element, field, fill, number, part, table } from "./dom.js";
import { empty, heading, panel, session, tag } from "./parts.js";
import { label, language, words } from "./words.js";

const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);
const share = (some, all) => (some / all).toLocaleString(language, { style: "percent", maximumFractionDigits: 1 });
const dollars = (cost) => cost.toLocaleString(language, { style: "currency", currency: "USD", maximumFractionDigits: cost < 1 ? 4 : 2 });
const seconds = (value) => words.seconds(value.toFixed(value < 10 ? 2 : 0));
const dayName = (date) => date.toLocaleDateString(language, { month: "short", day: "numeric" });
const HEADINGS = [words.tasks, words.stops.answered, words.asks, words.failures, words.latency, words.slowest, words.cost];

const cells = ({ tasks, stops, asks, failures, latency_p50, latency_p95, cost }) => [
  number(tasks), share(stops.answered ?? 0, tasks), share(asks, tasks), number(sum(failures)),
  seconds(latency_p50), seconds(latency_p95), dollars(cost),
];

function bars(counts, names) {
  const sorted = Object.entries(counts).sort((a, b) => b[1] - a[1]);
  const bar = ([name, value]) =>
    part("measure", element("span", {}, names[name] ?? name), element("meter", { max: sorted[0][1], value, ariaHidden: "true" }), element("b", {}, number(value)));
  return sorted.length ? sorted.map(bar) : part("small", words.none);
}

function chart(groups, days) {
  const most = Math.max(...groups.map((each) => each.tasks));
  const dates = Array.from({ length: days }, (_, place) => new Date(new Date().setDate(new Date().getDate() - days + 1 + place)));
  const column = (date) => {
    const found = groups.find(({ day }) => new Date(`${day}T00:00`).toDateString() === date.toDateString());
    const [all, failed] = [part("all"), part("failed")];
    all.style.height = `${(100 * (found?.tasks ?? 0)) / most}%`;
    failed.style.height = `${found ? (100 * sum(found.failures)) / found.tasks : 0}%`;
    all.append(failed);
    return element("div", { title: `${dayName(date)}: ${number(found?.tasks ?? 0)}` }, all);
  };
  const legend = part("legend", element("span", { className: "all" }, words.tasks), element("span", { className: "failed" }, words.failures));
  const columns = element("div", { className: "chart", role: "img", ariaLabel: words.perDay }, dates.map(column));
  return [part("axis small", element("span", {}, number(most)), legend), columns, part("axis small", [dates[0], dates.at(-1)].map((each) => element("span", {}, dayName(each))))];
}

function killSwitch(signal) {
  const body = part("halts");
  const nameOf = (tool) => (tool.startsWith("*") ? tool.replace("*", words.allWork) : tool.replace(/^\S+/, (name) => label(name)));
  const send = async (halted, tool, reason = "") => draw(await api("halts", { halted, tool, reason }));
  let seen = "";

  function halt() {
    const what = choice(["*", ...Object.keys(session.me.tools)].map((tool) => [tool, nameOf(tool)]));
    const why = element("input", { maxLength: 1000, required: true });
    const content = [element("p", { className: "help" }, words.haltHelp(session.me.tenant)), field(words.action, what), field(words.reason, why)];
    dialog(words.killSwitch, content, { confirm: words.halt, danger: true, run: () => send(true, what.value, why.value) });
  }

  const lift = (tool) =>
    dialog(words.lift, element("p", { className: "help" }, words.liftHelp), { confirm: words.lift, run: () => send(false, tool) });

  function draw(halts) {
    if (seen === (seen = JSON.stringify(halts))) return;
    const rows = halts.map(({ tool, reason, can_lift }) =>
      part("halt", tag("unknown", words.halted(nameOf(tool))), element("span", {}, reason), can_lift ? button(words.lift, () => lift(tool)) : part("small", words.cannotLift)));
    fill(body, part("", rows.length ? rows : words.running), button(`${words.halt}…`, halt, "danger"));
  }

  keepFresh(async () => draw(await api("halts")), signal, 5000);
  return panel(words.killSwitch, body);
}

export function overview(page, signal) {
  const period = choice([1, 7, 30, 90].map((days) => [days, words.days(days)]), { onchange: load });
  const group = choice(Object.entries(words.groups), { onchange: load });
  const [top, rows] = [part("figures"), part("scroll")];
  const breakdown = Object.assign(panel(words.breakdown, field(words.groupBy, group), rows), { hidden: true });
  const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  let newest = 0;
  period.value = 7;

  async function draw() {
    const [mine, days, by] = [++newest, Number(period.value), group.value];
    const read = (each) => api(`overview?${new URLSearchParams({ days, by: each, timezone })}`);
    const [daily, grouped = daily] = await Promise.all([...new Set(["day", by])].map(read));
    if (mine !== newest) return;
    const { total } = daily;
    breakdown.hidden = !total;
    if (!total) return fill(top, empty(words.noFigures));
    const name = (each) => (by === "day" ? dayName(new Date(`${each.day}T00:00`)) : String(each[by] || (by === "tenant" ? words.noTenant : "—")));
    fill(
      top,
      part("tiles", cells(total).map((value, place) => part("tile", part("small", HEADINGS[place]), element("b", {}, value)))),
      part("thirds", panel(words.perDay, chart(daily.groups, days)), panel(words.howEnded, bars(total.stops, words.stops)), panel(words.byLayer, bars(total.failures, words.layers))),
    );
    const listed = by === "day" ? grouped.groups.toReversed() : grouped.groups;
    fill(rows, table([words.groups[by], ...HEADINGS], listed.map((each) => [name(each), ...cells(each)]), "numbers"), grouped.left_out > 0 && part("small", words.leftOut(grouped.left_out)));
  }

  function load() {
    draw().catch(complain);
  }

  fill(page, heading("overview", field(words.period, period)), part("stack", killSwitch(signal), top, breakdown));
  load();
}
