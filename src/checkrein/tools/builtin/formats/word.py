"""Writes the numbers of a Word file's clauses and headings into their text.

The file holds only the rules for them. The converter numbers each run of items by itself, and
so would give a clause another number than Word shows.
"""

import io
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from lxml import etree  # type: ignore[import-untyped]

from checkrein.tools.builtin.formats.lists import LEVELS, Level, ListCounter, WordList
from checkrein.tools.builtin.passages import Unread

Element = Any  # lxml has no types

_TEXTS = ("header", "footer", "footnotes", "endnotes", "comments")
_COUNTING_FIELD = re.compile(r"\s*(LISTNUM|AUTONUM)", re.IGNORECASE)
_MAX_ANCESTORS = 50  # of a style


def with_numbers(parts: Mapping[str, bytes]) -> tuple[bytes, list[Unread]] | None:
    """Return the file with its numbers as plain text, or None if it is too damaged for that."""
    try:
        [body, *_] = _related(parts, "")["officeDocument"]
        related = _related(parts, body)
        numbering, styles = (
            _parsed(parts[related[kind][0]] if related[kind] else b"<none/>")
            for kind in ("numbering", "styles")
        )
        definitions, changed, lost = _Definitions(numbering, styles), dict(parts), set[str]()
        for name in {body, *(name for kind in _TEXTS for name in related[kind])}:
            root = _parsed(parts[name])
            lost.update(_write_numbers(root, definitions))
            changed[name] = etree.tostring(root, encoding="UTF-8", xml_declaration=True)
    except (etree.LxmlError, ValueError):
        return None
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, part in changed.items():
            archive.writestr(name, part)
    return file.getvalue(), sorted(map(Unread, lost))


def _parsed(part: bytes) -> Element:
    return etree.fromstring(part, etree.XMLParser(resolve_entities=False))


def _related(parts: Mapping[str, bytes], source: str) -> dict[str, list[str]]:
    """Return the names of the parts that one part links to, by the kind of link."""
    names = {unquote(name).lower().replace("\\", "/"): name for name in parts}
    folder, file = posixpath.split(source.lower().replace("\\", "/"))
    related = defaultdict(list)
    links = names.get(posixpath.join(folder, "_rels", f"{file}.rels"))
    for link in _parsed(parts[links]).iter("{*}Relationship") if links else ():
        path = posixpath.normpath(posixpath.join(folder, unquote(link.get("Target", ""))))
        if name := names.get(path.lstrip("/").lower()):
            related[link.get("Type", "").rpartition("/")[2]].append(name)
    return related


class _Definitions:
    """A file's lists, and the styles that put paragraphs into them."""

    def __init__(self, numbering: Element, styles: Element) -> None:
        self._styles = {_own(style, "styleId"): style for style in styles.iter("{*}style")}
        defaults = (
            name
            for name, style in self._styles.items()
            if _own(style, "type") == "paragraph" and _own(style, "default") in ("1", "true", "on")
        )
        self._default = next(defaults, None)
        abstracts = numbering.iter("{*}abstractNum")
        self._abstracts = {_integer(_own(each, "abstractNumId")): each for each in abstracts}
        self._instances = {_integer(_own(each, "numId")): each for each in numbering.iter("{*}num")}
        self._lists: dict[int, WordList | None] = {}

    def place(self, paragraph: Element) -> tuple[WordList, int] | None:
        """Return the list that a paragraph is in, and its level there."""
        style = _value(paragraph, "pPr/pStyle")
        chain = [paragraph, *self._lineage(style if style in self._styles else self._default)]
        ids = (_integer(_value(each, "pPr/numPr/numId")) for each in chain)
        if not (number := next((each for each in ids if each is not None), 0)):
            return None
        if number not in self._lists:
            self._lists[number] = self._list(number)
        if not (found := self._lists[number]):
            return None
        linked = {level.style: at for at, level in found.levels.items() if level.style}
        for each in chain:
            depth = linked.get(
                _own(each, "styleId") or "", _integer(_value(each, "pPr/numPr/ilvl"))
            )
            if depth is not None:
                return found, depth
        return found, 0

    def _lineage(self, name: str | None) -> list[Element]:
        styles: list[Element] = []
        while name and name in self._styles and len(styles) < _MAX_ANCESTORS:
            styles.append(self._styles[name])
            name = _value(styles[-1], "basedOn")
        return styles

    def _list(self, number: int) -> WordList | None:
        series = self._series(number)
        if link := _value(self._abstracts.get(series), "numStyleLink"):  # to a list style
            series = self._series(_integer(_value(self._styles.get(link), "pPr/numPr/numId")))
        if series is None or series not in self._abstracts:
            return None
        levels = {at: _level(each) for at, each in _by_level(self._abstracts[series], "lvl")}
        restarts = set()
        for at, override in _by_level(self._instances[number], "lvlOverride"):
            if (own := _child(override, "lvl")) is not None:
                levels[at] = _level(own)
            if (start := _integer(_value(override, "startOverride"))) is not None and at in levels:
                levels[at] = replace(levels[at], start=start)
                restarts.add(at)
        return WordList(id=number, series=series, levels=levels, restarts=frozenset(restarts))

    def _series(self, number: int | None) -> int | None:
        return _integer(_value(self._instances.get(number), "abstractNumId"))


def _by_level(holder: Element, tag: str) -> Iterator[tuple[int, Element]]:
    for element in holder.iterchildren(f"{{*}}{tag}"):
        if 0 <= (at := _integer(_own(element, "ilvl")) or 0) < LEVELS:
            yield at, element


def _level(element: Element) -> Level:
    form = next(element.iter("{*}numFmt"), None)  # a newer format is nested, before its fallback
    restarted_by = _integer(_value(element, "lvlRestart"))
    return Level(
        start=_integer(_value(element, "start")) or 0,
        form=_own(form, "format") or _own(form, "val") or "decimal",
        pattern="" if _is_on(element, "rPr/vanish") else _value(element, "lvlText") or "",
        gap="" if _value(element, "suff") == "nothing" else " ",
        restarted_by=LEVELS if restarted_by is None else restarted_by,
        is_legal=_is_on(element, "isLgl"),
        in_capitals=_is_on(element, "rPr/caps"),
        style=_value(element, "pStyle"),
    )


def _write_numbers(root: Element, definitions: _Definitions) -> Iterator[str]:
    """Put each label before its paragraph's text, and yield what cannot be numbered for sure."""
    # Text boxes are counted apart from the text around them. Each is stored in two forms.
    counters: dict[str, ListCounter] = defaultdict(ListCounter)
    for paragraph in [*root.iter("{*}p")]:
        if etree.QName(paragraph).namespace != etree.QName(root).namespace:
            continue
        if not (place := definitions.place(paragraph)):
            continue
        label, text = "", "".join(each.text or "" for each in paragraph.iter("{*}t"))
        if _is_counted(paragraph, text):
            around = paragraph.iterancestors("{*}txbxContent", "{*}Fallback")
            label = counters["".join(each.tag for each in around)].label(*place)
        if label and _is_hidden(paragraph):
            yield "sure numbers for the clauses after a hidden one"
            label = ""
        _relabel(paragraph, label + " " * (label[-1:].isdigit() and text[:1].isdigit()))
    if any(counter.has_unknown_format for counter in counters.values()):
        yield "the format of some clause numbers, which are given in digits"
    fields = root.iter("{*}instrText", "{*}fldSimple")
    if any(_COUNTING_FIELD.match(_own(each, "instr") or each.text or "") for each in fields):
        yield "clause numbers that LISTNUM or AUTONUM fields make"


def _is_counted(paragraph: Element, text: str) -> bool:
    """Word does not count what was deleted, a bare section break, or a cell under a merged one."""
    if any(_child(paragraph, f"pPr/rPr/{change}") is not None for change in ("del", "moveFrom")):
        return False
    if not text and _child(paragraph, "pPr/sectPr") is not None:
        return False
    if next(paragraph.iterancestors("{*}del", "{*}moveFrom"), None) is not None:
        return False
    if _child(next(paragraph.iterancestors("{*}tr"), None), "trPr/del") is not None:
        return False
    merge = _child(next(paragraph.iterancestors("{*}tc"), None), "tcPr/vMerge")
    return merge is None or _own(merge, "val") == "restart"


def _is_hidden(paragraph: Element) -> bool:
    runs = (run for run in paragraph.iter("{*}r") if _child(run, "t") is not None)
    return _is_on(paragraph, "pPr/rPr/vanish") and all(_is_on(run, "rPr/vanish") for run in runs)


def _relabel(paragraph: Element, label: str) -> None:
    """Take a paragraph out of its list, and start its text with `label`."""
    w = paragraph.tag.removesuffix("p")
    if (properties := _child(paragraph, "pPr")) is None:
        paragraph.insert(0, properties := etree.SubElement(paragraph, f"{w}pPr"))
    etree.strip_elements(properties, f"{w}numPr")
    etree.SubElement(etree.SubElement(properties, f"{w}numPr"), f"{w}numId", {f"{w}val": "0"})
    if label:
        properties.addnext(run := etree.SubElement(paragraph, f"{w}r"))
        keep_spaces = {"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
        etree.SubElement(run, f"{w}t", keep_spaces).text = label


def _child(element: Element, path: str) -> Element:
    """Return the element at `path`, or None. Strict files have another namespace."""
    for tag in path.split("/"):
        if element is not None:
            element = next(element.iterchildren(f"{{*}}{tag}"), None)
    return element


def _own(element: Element, attribute: str) -> str | None:
    if element is None:
        return None
    value: str | None = element.get(element.tag[: element.tag.find("}") + 1] + attribute)
    return value


def _value(element: Element, path: str) -> str | None:
    return _own(_child(element, path), "val")


def _is_on(element: Element, path: str) -> bool:
    switch = _child(element, path)
    return switch is not None and _own(switch, "val") not in ("0", "false", "off")


def _integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"\s*-?[0-9]{1,10}\s*", text) else None
