"""The clauses and headings of a Word file have the numbers that Word shows."""

import io
import random
import shutil
import zipfile
from pathlib import Path

import docx
import pytest

from checkrein.tools.builtin import document_search, index_documents
from checkrein.tools.builtin.formats import READERS
from checkrein.tools.builtin.passages import Passage

HOME = "http://schemas.openxmlformats.org"
KIND = "application/vnd.openxmlformats-officedocument.wordprocessingml"


def value(**settings):
    return "".join(f'<w:{tag} w:val="{given}"/>' for tag, given in settings.items())


def level(at, form="decimal", text=None, start=1, more=""):
    shown = value(lvlText=text or ".".join(f"%{n + 1}" for n in range(at + 1)))
    return f'<w:lvl w:ilvl="{at}">{value(start=start, numFmt=form)}{more}{shown}</w:lvl>'


def series(*levels, id=1):
    return f'<w:abstractNum w:abstractNumId="{id}">{"".join(levels)}</w:abstractNum>'


def instance(id=1, of=1, overrides=None):
    own = (
        f'<w:lvlOverride w:ilvl="{at}">{x}</w:lvlOverride>' for at, x in (overrides or {}).items()
    )
    return f'<w:num w:numId="{id}">{value(abstractNumId=of)}{"".join(own)}</w:num>'


def paragraph(properties="", text="x"):
    return f"<w:p><w:pPr>{properties}</w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>"


def listed(**settings):
    return f"<w:numPr>{value(**settings)}</w:numPr>"


def item(at=0, of=1, more="", text="x"):
    return paragraph(listed(ilvl=at, numId=of) + more, text)


def style(name, properties="", kind="paragraph", **settings):
    inner = f"{value(name=name, **settings)}<w:pPr>{properties}</w:pPr>"
    return f'<w:style w:type="{kind}" w:styleId="{name}">{inner}</w:style>'


def word_file(body, numbering, styles=""):
    def links(**targets):
        kinds = f"{HOME}/officeDocument/2006/relationships"
        each = (
            f'<Relationship Id="{k}" Type="{kinds}/{k}" Target="{t}"/>' for k, t in targets.items()
        )
        home = f"{HOME}/package/2006/relationships"
        return f'<Relationships xmlns="{home}">{"".join(each)}</Relationships>'

    parts = {
        "document": f"<w:body>{''.join(body)}</w:body>",
        "numbering": numbering,
        "styles": styles,
    }
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(
            "[Content_Types].xml",
            f'<Types xmlns="{HOME}/package/2006/content-types"><Default Extension="rels" '
            'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
            f'<Override PartName="/word/document.xml" ContentType="{KIND}.document.main+xml"/>'
            "</Types>",
        )
        archive.writestr("_rels/.rels", links(officeDocument="word/document.xml"))
        own = links(numbering="numbering.xml", styles="styles.xml")
        archive.writestr("word/_rels/document.xml.rels", own)
        for name, xml in parts.items():
            home = f"{HOME}/wordprocessingml/2006/main"
            archive.writestr(f"word/{name}.xml", f'<w:{name} xmlns:w="{home}">{xml}</w:{name}>')
    return file.getvalue()


def read(*parts):
    """The lines of a file, each without its text "x", and what is reported."""
    found = [*READERS[".docx"](word_file(*parts))]
    lines = [line for each in found if isinstance(each, Passage) for line in each.text.split("\n")]
    unread = [each.what for each in found if not isinstance(each, Passage)]
    return " ".join(line.removesuffix("x").strip() or "_" for line in lines), unread


OUTLINE = series(level(0), level(1), level(2)) + instance()
LEGAL = series(
    level(0, "upperRoman", "Art.%1"),
    level(1, "decimalZero", "§%1.%2", more="<w:isLgl/>"),
    level(2, "lowerLetter", "%1(%3)"),
)
CHINESE = series(
    level(0, "chineseCountingThousand", "第%1章"),
    level(1, "chineseCountingThousand", "第%2条", start=9, more=value(lvlRestart=0)),
    level(2, "japaneseCounting", "（%3）", more=value(suff="nothing")),
)
STYLES = (
    style("Clause", listed(numId=1))
    + style("Sub", listed(ilvl=1), basedOn="Clause")
    + style("Bold", basedOn="Sub")
    + style("Linked", listed(numId=1))
    + style("Legal", listed(numId=1), kind="numbering")
)
DELETED = '<w:rPr><w:del w:id="1" w:author="Ann"/></w:rPr>'
SCENES = {
    "text between items": (
        [item(), item(1), paragraph(), item(1), item(2), paragraph(), item(), item(1)],
        OUTLINE,
        "1 1.1 _ 1.2 1.2.1 _ 2 2.1",
    ),
    "a skipped level": ([item(), item(2), item(1)], OUTLINE, "1 1.1.1 1.2"),
    "two lists that alternate": (
        [item(), item(of=2), item(), item(of=2)],
        series(level(0, "lowerLetter", start=3), id=2) + OUTLINE + instance(2, of=2),
        "1 c 2 d",
    ),
    "a list that goes on with another": ([item(), item(of=2)], OUTLINE + instance(2), "1 2"),
    "a restart": (
        [item(), item(), item(of=2), item(1, of=2), item(of=2), item()],
        OUTLINE + instance(2, overrides={0: value(startOverride=7)}),
        "1 2 7 7.1 8 9",
    ),
    "an overridden format": (
        [item(), item(1), item(1, of=2)],
        OUTLINE + instance(2, overrides={1: level(1, "lowerRoman", "(%2)")}),
        "1 1.1 (ii)",
    ),
    "a level that only the top restarts": (
        [item(n) for n in (0, 1, 2, 1, 2, 0, 1, 2)],
        series(level(0), level(1), level(2, text="%3)", more=value(lvlRestart=1))) + instance(),
        "1 1.1 1) 1.2 2) 2 2.1 1)",
    ),
    "legal numbering": (
        [item(n) for n in (0, 0, 1, 2)],
        LEGAL + instance(),
        "Art.I Art.II §2.01 II(a)",
    ),
    "a Chinese statute": (
        [item(n) for n in (0, 1, 2, 2, 1, 0, 1, 2)],
        CHINESE + instance(),
        "第一章 第九条 （一） （二） 第十条 第二章 第十一条 （一）",
    ),
    "bullets between numbers": (
        [item(), item(1), item()],
        series(level(0), level(1, "bullet", "o")) + instance(),
        "1 - 2",
    ),
    "styles": (
        [paragraph(value(pStyle=name)) for name in ("Clause", "Sub", "Bold", "Linked")]
        + [paragraph(value(pStyle="Clause") + listed(numId=0)), item()],
        series(level(0), level(1), level(2, more=value(pStyle="Linked"))) + instance(),
        "1 1.1 1.2 1.2.1 _ 2",
    ),
    "a list style": (
        [item(), item(of=2)],
        series(value(styleLink="Legal"), level(0))
        + series(value(numStyleLink="Legal"), id=2)
        + instance()
        + instance(2, of=2),
        "1 2",
    ),
    "a deleted clause and a section break": (
        [item(), item(more=DELETED, text=""), item(more="<w:sectPr/>", text=""), item()],
        OUTLINE,
        "1 2",
    ),
}


@pytest.mark.parametrize("scene", SCENES)
def test_clauses_are_numbered_as_in_word(scene):
    body, numbering, shown = SCENES[scene]
    assert read(body, numbering, STYLES) == (shown, [])


FORMATS = {
    "lowerLetter": {26: "z", 28: "bb"},
    "upperRoman": {4: "IV", 1999: "MCMXCIX"},
    "ordinal": {2: "2nd", 12: "12th", 21: "21st"},
    "cardinalText": {13: "Thirteen", 42: "Forty-two"},
    "ordinalText": {1: "First", 20: "Twentieth", 35: "Thirty-fifth"},
    "chineseCounting": {10: "十", 21: "二十一", 105: "一○五"},
    "chineseCountingThousand": {19: "十九", 101: "一百〇一", 110: "一百一十", 1002: "一千〇二"},
    "chineseLegalSimplified": {12: "壹拾贰"},
    "japaneseCounting": {11: "十一", 111: "百十一"},
    "ideographTraditional": {2: "乙"},
    "decimalEnclosedCircle": {3: "③", 21: "21"},
    "decimalFullWidth": {10: "１０"},
}


@pytest.mark.parametrize("form", FORMATS)
def test_a_number_is_written_in_its_format(form):
    starts = FORMATS[form]
    numbering = "".join(series(level(0, form, start=n), id=n) for n in starts)
    numbering += "".join(instance(n, of=n) for n in starts)
    assert read([item(of=n) for n in starts], numbering) == (" ".join(starts.values()), [])


def test_headings_and_table_cells_carry_their_numbers_into_a_search(folder):
    def row(merge, text):
        first = f"<w:tc><w:tcPr>{merge}</w:tcPr>{item(1, text='')}</w:tc>"
        return f"<w:tr>{first}<w:tc>{paragraph(text=text)}</w:tc></w:tr>"

    rows = row(value(vMerge="restart"), "Kettle") + row("<w:vMerge/>", "Pot") + row("", "Pan")
    headings = [paragraph(value(pStyle="Heading1"), title) for title in ("Scope", "Goods")]
    styles = style("Heading1", listed(numId=1) + value(outlineLvl=0))
    file = word_file([*headings, f"<w:tbl>{rows}</w:tbl>"], OUTLINE, styles)
    (folder / "a.docx").write_bytes(file)
    [passage] = document_search(folder).invoke({"query": "kettle"})["passages"]
    assert passage["section"] == "2 Goods"
    assert passage["text"] == "| 2.1 | Kettle |\n| 2.1 | Pot |\n| 2.2 | Pan |"


def test_words_own_list_styles_are_numbered(folder):
    document = docx.Document()
    for text, name in [("Boil", "List Number"), ("Wait", "List Bullet"), ("Pour", "List Number")]:
        document.add_paragraph(text, name)
    document.save(folder / "a.docx")
    [passage] = document_search(folder).invoke({"query": "pour"})["passages"]
    assert passage["text"] == "1. Boil\n- Wait\n2. Pour"


@pytest.mark.parametrize(
    ("body", "numbering", "reported"),
    [
        (item(), series(level(0, "hindiCounting")) + instance(), "given in digits"),
        (
            item() + item(more="<w:rPr><w:vanish/></w:rPr>").replace("<w:t>x</w:t>", ""),
            OUTLINE,
            "hidden",
        ),
        (item() + '<w:p><w:fldSimple w:instr=" LISTNUM "/></w:p>', OUTLINE, "LISTNUM"),
        (item(), OUTLINE + "<w:a>" * 300 + "</w:a>" * 300, "the numbers of clauses"),
    ],
    ids=["format", "hidden", "field", "damage"],
)
def test_a_number_that_is_not_sure_is_reported(body, numbering, reported):
    assert reported in read([body], numbering)[1][-1]


def test_the_old_format_is_reported_as_having_no_numbers(folder):
    shutil.copy(Path(__file__).parent / "samples" / "old.doc", folder)
    assert "numbers of clauses" in index_documents(folder).skipped["old.doc"]


@pytest.mark.parametrize("seed", range(5))
def test_any_outline_gets_the_numbers_of_its_tree(seed):
    rng, body, shown = random.Random(seed), [], []

    def grow(path):
        for number in range(1, rng.randint(1 if path else 3, 4)):
            body.append(item(len(path), of=rng.choice([1, 2])))
            shown.append(".".join(map(str, [*path, number])))
            if rng.random() < 0.3:
                body.append(paragraph())
                shown.append("_")
            if len(path) < 8 - 2 * seed:
                grow([*path, number])

    grow([])
    numbering = series(*map(level, range(9))) + instance() + instance(2)
    assert read(body, numbering) == (" ".join(shown), [])


def test_no_odd_definition_loses_a_paragraph():
    rng = random.Random(0)

    def odd():
        return rng.choice([-1, 0, 1, 1, 2, 9, 10**9, 10**30, "", "one"])

    circle = style("A", listed(numId=1), basedOn="B") + style("B", basedOn="A")
    for _ in range(40):
        levels = [level(odd(), rng.choice([*FORMATS]), "%1%2%9", odd()) for _ in range(3)]
        link = value(numStyleLink="A") * rng.randint(0, 1)
        numbering = series(link, *levels) + instance(1, odd(), {odd(): value(startOverride=odd())})
        body = [item(odd(), odd(), text="kept;") for _ in range(5)]
        body.append(paragraph(value(pStyle="B"), "kept;"))
        assert read(body, numbering, circle)[0].count("kept;") == 6
