import shutil
import sys
from pathlib import Path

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


def test_a_pdf_form_is_read_with_its_entries_and_notes(folder):
    shutil.copy(SAMPLES / "form.pdf", folder)
    text = "Warranty claim\nSerial number: KT-9052\nThe receipt is missing."
    assert best(folder, "serial number") == ("page 1", text)


def test_raised_and_lowered_digits_in_a_pdf_stay_so(folder):
    shutil.copy(SAMPLES / "raised.pdf", folder)
    assert best(folder, "limit") == ("page 1", "The limit is 10⁶ parts of CO₂ in 2031.")


def test_scanned_pages_are_reported_to_the_user_and_the_model(folder):
    shutil.copy(SAMPLES / "part-scan.pdf", folder)
    skipped = {"part-scan.pdf": "it was read without what needs OCR on page 2, 3"}
    assert index_documents(folder).skipped == skipped
    assert document_search(folder).invoke({"query": "toaster"})["skipped"] == skipped
    assert best(folder, "kettle") == ("page 1", "Kettles are covered for two years.")


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        ("euc-kr", "euc-kr", "반품"),
        ("windows-1250", "cp1250", "żółć"),
        ("gb2312", "gbk", "朱镕基的水壶"),
        ("iso-8859-1", "cp1252", "“Pääsy” €5"),
        ("no such name", "utf-8", "水壶"),
        ("gbk", "utf-8-sig", "水壶"),
        ("utf-16", "utf-16", "水壶"),
    ],
)
def test_html_is_decoded_as_a_browser_does(folder, declared, encoding, text):
    (folder / "a.html").write_text(f'<meta charset="{declared}"><p>Kettle {text}', encoding)
    assert best(folder, "kettle") == (None, f"Kettle {text}")


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("10<sup>6</sup> of CO<sub>2</sub>", "10⁶ of CO₂"),
        ("2<sup>n</sup> on the 1<sup>st</sup>", "2^(n) on the 1st"),
        (
            "<table><tr><td rowspan=2>North<td>Pot<tr><td>Pan<tr><td colspan=2>Any<td>7</table>",
            "| North | Pot |\n| North | Pan |\n| Any | Any | 7 |",
        ),
    ],
)
def test_html_keeps_what_its_layout_means(folder, html, text):
    (folder / "a.html").write_text(f"<h1>Kettles</h1>{html}")
    assert best(folder, "kettle") == ("Kettles", text)


def test_html_with_damaged_text_is_reported_and_not_read_as_nonsense(folder):
    text = "退货政策：水壶可在30天内退货。".encode()
    (folder / "a.html").write_bytes(b"<meta charset=utf-8><p>" + text + b"\xe9" + text)
    assert "save it as UTF-8" in index_documents(folder).skipped["a.html"]


def test_merged_cells_that_would_fill_the_memory_are_refused(folder):
    (folder / "a.html").write_text("<table>" + "<tr><td rowspan=999 colspan=999>x" * 999)
    assert "merged cells are too large" in index_documents(folder).skipped["a.html"]


def test_the_name_of_an_empty_column_is_not_lost(folder):
    (folder / "a.csv").write_text("Kettle,Out of stock\nToaster,\n")
    assert best(folder, "stock") == ("row 1", "Out of stock")


def test_a_stray_nul_byte_costs_nothing(folder):
    (folder / "a.txt").write_bytes(b"Kettles can be returned\0 within 45 days.")
    assert best(folder, "kettle") == (None, "Kettles can be returned within 45 days.")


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


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("Toaster,19.90\nKettle,24.50\n", "Kettle; 24.50"),
        ("SKU-17,Toaster\nSKU-18,Kettle\n", "SKU-18; Kettle"),
        ("Item,2030,2031\nKettle,7,9\n", "Item: Kettle; 2030: 7; 2031: 9"),
    ],
)
def test_a_first_row_of_data_is_not_taken_for_column_names(folder, content, text):
    (folder / "a.csv").write_text(content)
    assert best(folder, "kettle") == ("row 2", text)
