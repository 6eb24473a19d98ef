// Chooses the language. A page that names its own keeps it.
import phrasesEn from "./phrases.en.js";
import phrasesZh from "./phrases.zh.js";
import en from "./words.en.js";
import zh from "./words.zh.js";

const wanted = document.documentElement.lang || localStorage.getItem("checkrein.language") || navigator.language;
export const language = wanted.startsWith("zh") ? "zh-CN" : "en";
export const words = language === "en" ? en : zh;
document.documentElement.lang = language;

export function switchLanguage() {
  localStorage.setItem("checkrein.language", language === "en" ? "zh" : "en");
  location.reload();
}

export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString(language, {
    year: new Date(seconds * 1000).getFullYear() === new Date().getFullYear() ? undefined : "numeric",
    month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
  });

const RESET = /(It resets at )(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d[+-]\d\d:\d\d)/g;
const inLocalTime = (text) => text.replace(RESET, (_, said, day, time) => said + when(new Date(`${day}T${time}`) / 1000));
const phrases = (language === "en" ? phrasesEn : phrasesZh)({ label, status: (name) => words.statuses[name] ?? name });

// Says the library's commonest sentences in the reader's words. Any other stays as it is.
export const phrase = (text) => phrases.reduce((said, [from, to]) => said.replace(from, to), inLocalTime(text ?? ""));

export function label(name) {
  const spaced = name.replace(/([a-z])([A-Z][a-z])/g, "$1 $2").replace(/[_-]+/g, " ").trim();
  return (spaced.charAt(0).toUpperCase() + spaced.slice(1)).replace(/\bid\b/gi, "ID") || name;
}
