"""How many files checkrein and four general converters read rightly.

Usage: python benchmarks/converters/compare.py [FOLDER TO KEEP THE FILES IN]

Needs markitdown[docx,pdf,pptx,xls,xlsx], kreuzberg, and what `office_files.py` needs.
A model wrote the files and the patterns that their text must match.
"""

import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import anydoc
import kreuzberg
import office_files
import office_oxide
import other_files
from markitdown import MarkItDown

from checkrein.tools.builtin.folders import File, read


def beside(first: str, second: str) -> str:
    """In neighbouring cells: of a Markdown table, an HTML table or a row with column names."""
    return rf"{first} ?(\||</td><td>|; \w+:) ?{second}"


RIGHT = {
    "plain": "水壶可在三十天内退货",
    **dict.fromkeys(["header", "footer"], "HT-77"),
    **dict.fromkeys(["footnote", "endnote", "textbox", "comment", "notes"], "clearance goods"),
    **dict.fromkeys(["group", "cell-note", "drawn-box"], "clearance goods"),
    **dict.fromkeys(["hidden", "hidden-sheet"], r"(?s)\A(?!.*Secret)"),
    **dict.fromkeys(["rowspan", "merged"], beside("North", "Toaster") + r"|\| ?\| Toaster \| 14"),
    **dict.fromkeys(["commas", "semicolons", "title"], beside("Toaster", "14")),
    **dict.fromkeys(["formula", "uncalculated"], r"\b42\b|6\*7"),
    **{name: re.escape(sentence) for name, sentence in other_files.SENTENCES.items()},
    "superscript": r"10(⁶|\^\W?6|<sup>6)",
    "subscript": r"101(₂|[_~]\W?2|<sub>2)",
    "colspan": r"Elsewhere \|[^|\n]*\| 14",
    "numbered": r"2\. Empty it",
    "tracked": "Within 30 days",
    "equation": r"17\W*(/|over|\}\{)\W*43",
    "percent": r"7\.5%|0\.075",
    "currency": r"1,?234\.5",
    "date": "2031-03-09",
    "chinese-date": "2031年3月9日|2031-03-09",
    "duration": "36:00|1 days?,? 12:00",
    "zeros": "00042",
    "rounded": r"0\.6[67]",
    "sheets": r"(?s)价格.*水壶.*199",
    "chart": r"(?s)Kettle.*731",
    "form": "KT-9052",
    "part-scan": "needs OCR",
}


def ours(path: Path) -> tuple[str, bool]:
    passages, skipped, _ = read(File(str(path), ""))
    return "\n".join(f"{section}\n{text}" for section, text in passages), bool(skipped)


def by_kreuzberg(path: Path) -> tuple[str, bool]:
    result = kreuzberg.extract_file_sync(
        path, config=kreuzberg.ExtractionConfig(output_format="markdown", use_cache=False)
    )
    return result.content, bool(result.processing_warnings)


# Each gives a file's text, and whether it said that something was left out.
CONVERTERS = {
    "checkrein": ours,
    "markitdown": lambda path: (MarkItDown().convert_local(path).markdown, False),
    "kreuzberg": by_kreuzberg,
    "anydoc": lambda path: (anydoc.to_markdown(str(path)), False),
    "office-oxide": lambda path: (office_oxide.to_markdown(str(path)), False),
}


def verdict(converter: str, path: Path) -> str:
    try:
        text, is_reported = CONVERTERS[converter](path)
    except Exception:
        return "reported"
    if text.strip() and re.search(RIGHT[path.stem], re.sub(" +", " ", text.replace("\\", ""))):
        return "right"
    return "reported" if is_reported else "wrong"


def main(folder: Path) -> None:
    if not any(folder.iterdir()):
        office_files.write_all(folder)
        other_files.write_all(folder)
    for converter in CONVERTERS:
        verdicts = {path.name: verdict(converter, path) for path in sorted(folder.iterdir())}
        print(converter, dict(sorted(Counter(verdicts.values()).items())))
        print("    wrong:", *(name for name in verdicts if verdicts[name] == "wrong"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
