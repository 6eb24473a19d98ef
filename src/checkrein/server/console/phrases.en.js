// The library's sentences that are written for programmers, in words for everyone.
export default ({ label, status }) => [
  [/\S+ demands approval for these arguments\./, "The policy asks for approval of this action."],
  [/ If outsiders cannot write what \S+ returns, declare it with outside=False\./, ""],
  [/^Its undo, action \w+, is (\w+)\./, (_, name) => `Its undo: ${status(name)}.`],
  [/^It was not carried out: \w+\./, "It was not carried out."],

  // Refusals
  [/^The edit is refused, so nothing was changed: (?:[a-z_]+: )?/, "The edit was not saved. "],
  [/ \(expected \{.*?\)(?=; [\w.]+: |$)/g, "."],
  [/([\w.]+): (?:Input should be a valid (?:number|decimal)[^.]*|must satisfy type "number")\./g, (_, name) => `${label(name)} must be a number. Write it without commas or units, such as 1200.50.`],
  [/([\w.]+): (?:Input should be a valid integer[^.]*|must satisfy type "integer")\./g, (_, name) => `${label(name)} must be a whole number. Write it without commas or units, such as 1200.`],
  [/([\w.]+): (?:Input|String) should /g, (_, name) => `${label(name)} should `],
  [/\.; /g, ". "],
  [/^This approver has (edited|ordered|already approved) action \w+,/, "You have $1 this,"],
  [/^The wait of \S+ \(\w+\) has expired, so nothing was changed\..*/, "This has expired, so nothing was changed. It must be asked for again."],
  [/has (\d+) write\(s\) whose outcome is not known/, (_, n) => `has ${n} ${n === "1" ? "action" : "actions"} whose outcome is not known`],
  ["Settle them first.", "First record what happened, under Needs attention."],
];
