"""Writes Word, Excel and PowerPoint files, each with one thing that readers get wrong.

Needs python-docx, openpyxl, XlsxWriter, python-pptx and LibreOffice's `soffice`.
"""

import datetime
import subprocess
from pathlib import Path

import docx
import openpyxl
import pptx
import xlsxwriter
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

BOX = (0, 0, 4_000_000, 2_000_000)
TABLE = [["Region", "Item", "Days"], ["North", "Kettle", "30"], ["", "Toaster", "14"]]
_NAMESPACES = {
    "office": "office",
    "text": "text",
    "draw": "drawing",
    "svg": "svg-compatible",
    "style": "style",
}
# What python-docx cannot write, as the body of an OpenDocument text.
WRITER = {
    "footnote": """<text:p>Kettles<text:note text:note-class="footnote"><text:note-body>
        <text:p>Except clearance goods</text:p></text:note-body></text:note></text:p>""",
    "endnote": """<text:p>Kettles<text:note text:note-class="endnote"><text:note-body>
        <text:p>Except clearance goods</text:p></text:note-body></text:note></text:p>""",
    "textbox": """<text:p>Kettles<draw:frame text:anchor-type="paragraph" svg:width="8cm"
        svg:height="2cm"><draw:text-box><text:p>Except clearance goods</text:p></draw:text-box>
        </draw:frame></text:p>""",
    "tracked": """<text:tracked-changes><text:changed-region text:id="c"><text:deletion>
        <office:change-info/><text:p>14</text:p></text:deletion></text:changed-region>
        </text:tracked-changes><text:p>Within <text:change text:change-id="c"/>30 days</text:p>""",
    "equation": """<text:p>The share is <draw:frame text:anchor-type="as-char"><draw:object>
        <math xmlns="http://www.w3.org/1998/Math/MathML"><mfrac><mn>17</mn><mn>43</mn></mfrac>
        </math></draw:object></draw:frame></text:p>""",
}


def write_all(folder: Path) -> None:
    word_files(folder)
    excel_files(folder)
    powerpoint_files(folder)
    spaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for prefix, name in _NAMESPACES.items()
    )
    for name, body in WRITER.items():
        (folder / f"{name}.fodt").write_text(
            f'<?xml version="1.0"?><office:document {spaces} office:version="1.2" '
            'office:mimetype="application/vnd.oasis.opendocument.text">'
            f"<office:body><office:text>{body}</office:text></office:body></office:document>"
        )
    convert(folder, "*.fodt", "docx")
    for source in folder.glob("*.fodt"):
        source.unlink()
    for new, old in [("docx", "doc"), ("xlsx", "xls"), ("pptx", "ppt")]:
        convert(folder, f"*.{new}", old)


def convert(folder: Path, pattern: str, suffix: str) -> None:
    command = ["soffice", "--headless", "--convert-to", suffix, "--outdir", folder]
    subprocess.run([*command, *folder.glob(pattern)], check=True, capture_output=True)


def word_files(folder: Path) -> None:
    names = "plain header footer superscript subscript rowspan colspan comment numbered hidden"
    files = {name: docx.Document() for name in names.split()}
    for document in files.values():
        document.add_heading("退货政策", 1)
        document.add_paragraph("水壶可在三十天内退货。")
    files["header"].sections[0].header.paragraphs[0].text = "Contract HT-77"
    files["footer"].sections[0].footer.paragraphs[0].text = "Contract HT-77"
    files["superscript"].add_paragraph("Limit 10").add_run("6").font.superscript = True
    files["subscript"].add_paragraph("Code 101").add_run("2").font.subscript = True
    files["hidden"].add_paragraph().add_run("Secret margin").font.hidden = True
    merge(files["rowspan"].add_table(3, 3), files["colspan"].add_table(3, 3))
    files["comment"].add_comment(files["comment"].paragraphs[1].runs, "Except clearance goods")
    for step in ["Unplug it", "Empty it"]:
        files["numbered"].add_paragraph(step, "List Number")
    for name, document in files.items():
        document.save(folder / f"{name}.docx")


def merge(down, across) -> None:
    """Word and PowerPoint tables are filled alike."""
    down.cell(1, 0).merge(down.cell(2, 0))
    across.cell(2, 0).merge(across.cell(2, 1))
    for table, rows in [(down, TABLE), (across, [*TABLE[:2], ["Elsewhere", "", "14"]])]:
        for row, texts in enumerate(rows):
            for column, text in enumerate(texts):
                if text:
                    table.cell(row, column).text = text


def excel_files(folder: Path) -> None:
    cells = {
        "percent": (0.075, "0.0%"),
        "currency": (1234.5, '"¥"#,##0.00'),
        "date": (datetime.date(2031, 3, 9), "yyyy-mm-dd"),
        "chinese-date": (datetime.date(2031, 3, 9), 'yyyy"年"m"月"d"日"'),
        "duration": (1.5, "[h]:mm"),
        "zeros": (42, "00000"),
        "rounded": (2 / 3, "0.00"),
        "uncalculated": ("=6*7", "General"),
    }
    for name, (value, code) in cells.items():
        book = openpyxl.Workbook()
        book.active.append(["Item", "Value"])
        book.active.append(["Kettle", value])
        book.active["B2"].number_format = code
        book.save(folder / f"{name}.xlsx")
    for name in ["formula", "merged", "sheets", "hidden-sheet", "cell-note", "drawn-box"]:
        with xlsxwriter.Workbook(folder / f"{name}.xlsx") as book:
            sheet = book.add_worksheet("Returns")
            for row, texts in enumerate(TABLE):
                sheet.write_row(row, 0, texts)
            match name:
                case "formula":
                    sheet.write_formula("C2", "=6*7", value=42)
                case "merged":
                    sheet.merge_range("A2:A3", "North")
                case "sheets":
                    book.add_worksheet("价格").write_row(0, 0, ["水壶", 199])
                case "hidden-sheet":
                    hidden = book.add_worksheet("Costs")
                    hidden.write("A1", "Secret margin")
                    hidden.hide()
                case "cell-note":
                    sheet.write_comment("B2", "Except clearance goods")
                case "drawn-box":
                    sheet.insert_textbox("E2", "Except clearance goods")


def powerpoint_files(folder: Path) -> None:
    names = "plain notes group rowspan colspan chart superscript"
    files = {name: pptx.Presentation() for name in names.split()}
    slides = {name: deck.slides.add_slide(deck.slide_layouts[1]) for name, deck in files.items()}
    for slide in slides.values():
        slide.shapes.title.text = "退货政策"
        slide.placeholders[1].text = "水壶可在三十天内退货。"
    slides["notes"].notes_slide.notes_text_frame.text = "Except clearance goods"
    slides["group"].shapes.add_group_shape().shapes.add_textbox(
        *BOX
    ).text = "Except clearance goods"
    merge(*(slides[name].shapes.add_table(3, 3, *BOX).table for name in ["rowspan", "colspan"]))
    data = CategoryChartData()
    data.categories = ["Kettle", "Toaster"]
    data.add_series("Sold", [731, 208])
    slides["chart"].shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, *BOX, data)
    paragraph = slides["superscript"].shapes.add_textbox(*BOX).text_frame.paragraphs[0]
    paragraph.add_run().text = "Limit 10"
    raised = paragraph.add_run()
    raised.text = "6"
    raised.font._element.set("baseline", "30000")  # python-pptx has no name for it
    for name, deck in files.items():
        deck.save(folder / f"{name}.pptx")
