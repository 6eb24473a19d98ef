import datetime
import io
import shutil
import sys
import zipfile
from pathlib import Path

import docx
import pptx
import pytest
import xlsxwriter
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from checkrein.tools.builtin import document_search, index_documents

SAMPLES = Path(__file__).parent / "samples"
TABLE = [["Region", "Item", "Days"], ["North", "Kettle", "30"], ["", "Toaster", "14"]]
BOX = (0, 0, 4_000_000, 2_000_000)


def found(folder, query):
    passages = document_search(folder).invoke({"query": query})["passages"]
    return [(passage.get("section"), passage["text"]) for passage in passages]


def fill(table):
    table.cell(1, 0).merge(table.cell(2, 0))
    for row, texts in enumerate(TABLE):
        for column, text in enumerate(texts):
            if text:
                table.cell(row, column).text = text


def returns_sheet(book):
    sheet = book.add_worksheet("Returns")
    for row, texts in enumerate(TABLE):
        sheet.write_row(row, 0, texts)
    return sheet


def test_word_headings_and_merged_cells_are_kept(folder):
    document = docx.Document()
    document.add_heading("退货政策", 1)
    fill(document.add_table(3, 3))
    document.save(folder / "a.docx")
    table = "| Region | Item | Days |\n| North | Kettle | 30 |\n| North | Toaster | 14 |"
    assert found(folder, "toaster") == [("退货政策", table)]
    assert index_documents(folder).skipped == {}


@pytest.mark.parametrize("place", ["header", "footer", "comment"])
def test_word_text_outside_the_body_is_read(folder, place):
    document = docx.Document()
    body = document.add_paragraph("Kettles")
    if place == "comment":
        document.add_comment(body.runs, "Contract HT-77")
    else:
        getattr(document.sections[0], place).paragraphs[0].text = "Contract HT-77"
    document.save(folder / "a.docx")
    [(_, text)] = found(folder, "contract")
    assert "Contract HT-77" in text


def test_raised_and_lowered_digits_in_word_stay_so(folder):
    document = docx.Document()
    paragraph = document.add_paragraph("Limit: 10")
    paragraph.add_run("6").font.superscript = True
    paragraph.add_run(" of CO")
    paragraph.add_run("2").font.subscript = True
    document.save(folder / "a.docx")
    assert found(folder, "limit") == [(None, "Limit: 10⁶ of CO₂")]


@pytest.mark.parametrize(
    ("tag", "unread"),
    [("m:oMath", "the layout of equations"), ("w:ruby", "words with phonetic guides")],
)
def test_what_word_cannot_give_as_text_is_reported(folder, tag, unread):
    document = docx.Document()
    document.add_paragraph("Kettles").runs[0].element.append(docx.oxml.OxmlElement(tag))
    document.save(folder / "a.docx")
    assert index_documents(folder).skipped == {"a.docx": f"it was read without {unread}"}


def test_a_large_picture_in_word_is_reported(folder):
    picture = io.BytesIO()
    Image.new("L", (10, 14)).save(picture, "PNG")
    for name, width in [("scan", 5_000_000), ("logo", 500_000)]:
        document = docx.Document()
        document.add_paragraph("Kettles")
        document.add_picture(picture, width)
        document.save(folder / f"{name}.docx")
    assert str(index_documents(folder)) == (
        "2 documents (2 newly indexed)\n"
        "Skipped part of scan.docx: it was read without large pictures and embedded objects"
    )


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.075, "0.0%", "7.5%"),
        (1234.5, '"¥"#,##0.00', "¥1,234.50"),
        ("Red\r\nor blue", "@", "Red or blue"),
        (42, "00000", "00042"),
        (datetime.date(2031, 3, 9), "yyyy-mm-dd", "2031-03-09"),
        (1.5, "[h]:mm:ss", "36:00:00"),
    ],
)
def test_an_excel_cell_reads_as_it_is_shown(folder, value, code, shown):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["Item", "Value"])
        sheet.write(1, 0, "Kettle")
        sheet.write(1, 1, value, book.add_format({"num_format": code}))
    assert found(folder, "kettle") == [(None, f"Item: Kettle; Value: {shown}")]


def test_an_excel_row_has_its_sheet_its_merged_cells_and_its_results(folder):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        sheet = returns_sheet(book)
        sheet.merge_range("A2:A3", "North")
        sheet.write_formula("C3", "=6*7", value=42)
        book.add_worksheet("价格").write_row(0, 0, ["水壶", 199])
    assert found(folder, "toaster") == [("Returns", "Region: North; Item: Toaster; Days: 42")]
    assert found(folder, "水壶") == [("价格", "水壶; 199")]
    assert index_documents(folder).skipped == {}


def test_a_title_and_a_header_of_two_rows_are_told_apart(folder):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for cells, text in [("A1:C1", "Stock list"), ("A2:A3", "Item"), ("B2:C2", "Sold")]:
            sheet.merge_range(cells, text)
        sheet.write_row("B3", ["Online", "In shops"])
        sheet.write_row("A4", ["Kettle", 7, 9])
    assert found(folder, "kettle") == [(None, "Item: Kettle; Sold Online: 7; Sold In shops: 9")]


@pytest.mark.parametrize(
    ("change", "unread"),
    [
        (lambda book, sheet: sheet.write_comment("B2", "Secret"), "notes on cells"),
        (lambda book, sheet: sheet.insert_textbox("E2", "Secret"), "pictures, charts and text"),
        (lambda book, sheet: sheet.set_row(2, options={"hidden": True}), "hidden rows"),
        (lambda book, sheet: book.add_worksheet().hide(), "hidden sheets"),
        (lambda book, sheet: sheet.write_formula("C2", "=6*7"), "formulas with no result"),
    ],
)
def test_what_a_workbook_holds_besides_its_cells_is_reported(folder, change, unread):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        change(book, returns_sheet(book))
    report = index_documents(folder)
    assert report.files == 1
    assert report.skipped["a.xlsx"].startswith(f"it was read without {unread}")


def test_slides_are_read_with_their_notes_tables_and_charts(folder):
    deck = pptx.Presentation()
    titled, plain, charted = (deck.slides.add_slide(deck.slide_layouts[n]) for n in (1, 6, 6))
    titled.shapes.title.text = "退货政策"
    titled.placeholders[1].text = "水壶可在三十天内退货。"
    titled.notes_slide.notes_text_frame.text = "Except clearance goods"
    fill(plain.shapes.add_table(3, 3, *BOX).table)
    data = CategoryChartData()
    data.categories = ["Blender"]
    data.add_series("Sold", [731])
    charted.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, *BOX, data)
    deck.save(folder / "a.pptx")
    [(section, text)] = found(folder, "水壶")
    assert section == "退货政策"
    assert "Except clearance goods" in text
    [(section, text)] = found(folder, "toaster")
    assert section is None
    assert "| North | Toaster | 14 |" in text
    assert "731" in found(folder, "blender")[0][1]


def test_the_formats_before_2007_are_read(folder):
    for name in ["old.doc", "old.xls"]:
        shutil.copy(SAMPLES / name, folder)
    assert found(folder, "水壶") == [("退货政策", "水壶可在三十天内退货。")]
    assert found(folder, "toaster") == [(None, "Region: North; Item: Toaster; Days: 14")]


def test_a_file_is_read_for_what_it_is_whatever_its_suffix(folder):
    with xlsxwriter.Workbook(folder / "a.xls") as book:
        returns_sheet(book)
    assert found(folder, "kettle") == [(None, "Region: North; Item: Kettle; Days: 30")]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"word/media/body.xml": b" " * 100_000_001}, "unpacks to over 100 MB"),
        ({"word/media/body.bin": b"<w:p/>" * 2_000_001}, "over 2,000,000 tags"),
        (dict.fromkeys(map(str, range(10_001)), b""), "10,000 parts"),
    ],
    ids=["size", "tags", "parts"],
)
def test_a_small_file_that_unpacks_to_much_is_refused(folder, parts, cause):
    with zipfile.ZipFile(folder / "a.docx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    assert cause in index_documents(folder).skipped["a.docx"]


def test_a_long_text_in_many_cells_is_refused(folder):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["x" * 30_000] * 4_000)
    assert index_documents(folder).skipped == {
        "a.xlsx": "its cells hold over 100 MB of text; split it"
    }


def test_without_the_extra_the_report_names_it(folder, monkeypatch):
    shutil.copy(SAMPLES / "old.doc", folder)
    monkeypatch.setitem(sys.modules, "anydoc", None)
    assert "'documents' extra" in index_documents(folder).skipped["old.doc"]
