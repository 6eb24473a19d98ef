import shutil
import sys
from pathlib import Path

import docx
import pytest

from checkrein.tools.builtin import document_search, index_documents

SAMPLES = Path(__file__).parent / "samples"


def best(folder, query):
    passage = document_search(folder).invoke({"query": query})["passages"][0]
    return passage.get("section"), passage["text"]


def test_a_pdf_passage_names_its_page(folder):
    shutil.copy(SAMPLES / "policy.pdf", folder / "POLICY.PDF")
    assert best(folder, "kettle") == ("page 2", "Kettles can be returned within 45 days.")
    assert best(folder, "退货") == ("page 3", "电水壶可在三十天内退货。")


def test_files_without_readable_text_say_why(folder):
    for name in ["scan.pdf", "locked.pdf"]:
        shutil.copy(SAMPLES / name, folder)
    (folder / "cut.pdf").write_bytes((SAMPLES / "policy.pdf").read_bytes()[:300])
    (folder / "old.docx").write_bytes(b"\xd0\xcf\x11\xe0")
    assert index_documents(folder).skipped == {
        "cut.pdf": "it is no valid PDF",
        "locked.pdf": "it needs a password",
        "old.docx": "it is damaged or is not an Office file; open it and save it again",
        "scan.pdf": "it has no text; a scan needs OCR first",
    }


def test_a_file_skipped_for_a_missing_extra_is_read_once_it_is_installed(folder, monkeypatch):
    shutil.copy(SAMPLES / "policy.pdf", folder)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pypdfium2", None)
        assert "'documents' extra" in index_documents(folder).skipped["policy.pdf"]
    assert index_documents(folder).files == 1


def test_word_headings_and_tables_are_kept(folder):
    document = docx.Document()
    document.add_heading("退货政策", 1)
    cells = [cell for row in document.add_table(2, 2).rows for cell in row.cells]
    for cell, text in zip(cells, ["商品", "天数", "水壶", "45"], strict=True):
        cell.text = text
    document.save(folder / "policy.docx")
    assert best(folder, "水壶") == ("退货政策", "| 商品 | 天数 |\n| 水壶 | 45 |")


def test_html_is_read_as_a_visitor_sees_it(folder):
    (folder / "a.html").write_text(
        "<head><meta charset=gbk><title>售后</title><style>kettle{}</style><body><nav>kettle</nav>"
        "<script>kettle()</script><p><a href=/x>Kettles</a> &amp; <b>pots</b>: 45&nbsp;days",
        "gbk",
    )
    assert best(folder, "kettle") == ("售后", "Kettles & pots: 45 days")


def test_html_with_endless_open_tags_is_still_read(folder):
    (folder / "a.html").write_text("<font>" * 2000 + "Kettles")
    assert best(folder, "kettle") == (None, "Kettles")


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ('item,price\ntoaster,9\nkettle,"1,5"\n', 3),
        ("item;price\r\ntoaster;9,5\r\nkettle;1,5\r\n", 3),
        ("Exported;today\nitem;price;note\n\x1b[32mkettle\0;1,5;", 3),
        pytest.param(f'item,price\n{"pot " * 40_000},9\nkettle,"1,5"', 3, id="a long cell"),
        ("sep=;\nitem;price\nkettle;1,5", 3),
        ("Price list\t\n\t\nitem\tprice\t\n\nkettle\t1,5\t\n", 5),
    ],
)
def test_a_csv_row_comes_with_its_column_names(folder, content, row):
    (folder / "a.csv").write_text(content, "utf-8-sig", newline="")
    assert best(folder, "kettle") == (f"row {row}", "item: kettle; price: 1,5")
