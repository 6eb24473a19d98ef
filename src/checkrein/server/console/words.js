// Chooses the language. A page that names its own keeps it.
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

// Says the library's commonest sentences in the reader's words. Any other stays as it is.
export const phrase = (text) => words.phrases.reduce((said, [from, to]) => said.replace(from, to), text ?? "");

export function label(name) {
  const spaced = name.replace(/([a-z])([A-Z][a-z])/g, "$1 $2").replace(/[_-]+/g, " ").trim();
  return (spaced.charAt(0).toUpperCase() + spaced.slice(1)).replace(/\bid\b/gi, "ID") || name;
}
