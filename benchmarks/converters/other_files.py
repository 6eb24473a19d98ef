"""Writes text, CSV, HTML and PDF files, each with one thing that readers get wrong."""

import shutil
from pathlib import Path

from office_files import convert

SAMPLES = Path(__file__).parents[2] / "tests" / "tools" / "builtin" / "samples"
# Each is saved in the encoding that names it.
SENTENCES = {
    "gbk": "水壶可在购买后三十天内退货，运费由买方承担。",
    "big5": "顧客可以在購買後三十天內退還商品，運費由買方負擔。",
    "shift_jis": "返品は購入後三十日以内に受け付けます。",
    "euc-kr": "주전자는 구매 후 삼십 일 안에 반품할 수 있습니다.",
    "windows-1250": "Czajnik można zwrócić w ciągu trzydziestu dni.",
    "windows-1251": "Вы можете вернуть чайник в течение тридцати дней.",
    "windows-1252": "Säilytä kuitti, sillä tarvitset sitä myöhemmin.",
    "utf-16": "水壶 and kettles can be returned.",
}
_HEADER = "<table><tr><th>Region<th>Item<th>Days</tr>"
TEXTS = {
    "superscript.html": "<p>Limit 10<sup>6</sup></p>",
    "subscript.html": "<p>Code 101<sub>2</sub></p>",
    "rowspan.html": f"{_HEADER}<tr><td rowspan=2>North</td><td>Kettle</td><td>30</td></tr>"
    "<tr><td>Toaster</td><td>14</td></tr></table>",
    "colspan.html": f"{_HEADER}<tr><td colspan=2>Elsewhere</td><td>14</td></tr></table>",
    "hidden.html": "<p>Kettles</p><p hidden>Secret margin</p>",
    "commas.csv": "Item,Days\nToaster,14\n",
    "semicolons.csv": "Item;Days\r\nToaster;14\r\n",
    "title.csv": "Returns\n\nItem,Days\nToaster,14\n",
}


def write_all(folder: Path) -> None:
    for encoding, sentence in SENTENCES.items():
        (folder / f"{encoding}.txt").write_text(sentence, encoding)
        page = f'<html><head><meta charset="{encoding}"></head><body>{sentence}</body></html>'
        (folder / f"{encoding}.html").write_text(page, encoding)
    for name, text in TEXTS.items():
        (folder / name).write_text(text, newline="")
    for name in ["plain", "header", "superscript", "subscript", "footnote", "textbox"]:
        convert(folder, f"{name}.docx", "pdf")
    for name in ["form.pdf", "part-scan.pdf"]:
        shutil.copy(SAMPLES / name, folder)
