"""Arabic and Hebrew in a PDF are read in their order, or the doubt is reported."""

import random

import pytest

from checkrein.tools.builtin import document_search, index_documents
from checkrein.tools.builtin.formats import READERS

LAM_ALEF = "لا"


def pdf(glyphs, matrix="1 0 0 1"):
    """One line of glyphs, from left to right. Each is named by the text that it stands for."""
    codes = {glyph: f"{65 + at:02X}" for at, glyph in enumerate(dict.fromkeys(glyphs))}
    names = " ".join(f"<{code}> <{text.encode('utf-16-be').hex()}>" for text, code in codes.items())
    streams = [
        f"BT /F 9 Tf {matrix} 300 400 Tm <{''.join(map(codes.get, glyphs))}> Tj ET",
        f"begincmap {len(codes)} beginbfchar {names} endbfchar endcmap",
    ]
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Count 1/Kids[3 0 R]>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 900 900]/Resources<</Font<</F 4 0 R>>>>"
        "/Contents 5 0 R>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Courier/ToUnicode 6 0 R>>",
        *(f"<</Length {len(stream)}>>stream\n{stream}\nendstream" for stream in streams),
    ]
    body = "".join(f"{at} 0 obj\n{each}\nendobj\n" for at, each in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def printed(word):
    """The glyphs of an Arabic or Hebrew word, from left to right."""
    return [LAM_ALEF if sign == "*" else sign for sign in word.replace(LAM_ALEF, "*")[::-1]]


def read(glyphs, **options):
    passage, *unread = READERS[".pdf"](pdf(glyphs, **options))
    return passage.text, unread


@pytest.mark.parametrize(
    ("glyphs", "text"),
    [
        (printed("لا يمكن الاستلام."), "لا يمكن الاستلام."),
        (["\ufee1", "\ufefc", "\ufeb3"], "سلام"),
        (["في", " ", "ك", "لم"], "لمك في"),
        ([*".1,250.50 ", *printed("السعر")], "السعر 1,250.50."),
        ([*"KT-9052 ", *printed("رمز المنتج")], "رمز المنتج KT-9052"),
        ([*"(%15 ", *printed("ضريبة"), ")", *printed("ثمن ")], "ثمن (ضريبة 15%)"),
        ([*"They say ", *printed("سلام عليكم"), *" to greet."], "They say سلام عليكم to greet."),
        ([*"03-555 ,", *printed("שלום עולם")], "שלום עולם, 03-555"),
    ],
)
def test_a_line_is_read_in_its_order(glyphs, text):
    assert read(glyphs) == (text, [])


@pytest.mark.parametrize("matrix", ["1 0 0 1", "0 1 -1 0", "0 -1 1 0", "2 0 0 2"])
def test_any_mix_of_words_and_numbers_is_read_at_any_angle(matrix):
    rng = random.Random(matrix)
    for _ in range(15):
        words, glyphs = [], []
        for at in range(2 * rng.randint(0, 3) + 1):
            if at % 2:
                words.append(rng.choice(["7", "12.5", "2031/03/09", "٣٥٠", "Acme Ltd", "A4"]))
            else:
                words.append("".join(rng.choices([*"بتسعمن", LAM_ALEF], k=rng.randint(2, 5))))
            glyphs[:0] = [*(words[-1] if at % 2 else printed(words[-1])), " "]
        assert read(glyphs[:-1], matrix=matrix) == (" ".join(words), [])


@pytest.mark.parametrize(
    "glyphs", [[*"0132-555 ", *printed("هاتف")], ["د", "م", "مح"], printed("كَتَبَ"), ["بعد 30 يوما"]]
)
def test_an_order_that_the_page_leaves_open_is_reported(folder, glyphs):
    (folder / "a.pdf").write_bytes(pdf(glyphs))
    assert "right-to-left letters or numbers on page 1" in index_documents(folder).skipped["a.pdf"]


def test_a_word_with_a_ligature_is_found(folder):
    (folder / "a.pdf").write_bytes(pdf(printed("سعر الغلاية")))
    [passage] = document_search(folder).invoke({"query": "الغلاية"})["passages"]
    assert passage["text"] == "سعر الغلاية"
