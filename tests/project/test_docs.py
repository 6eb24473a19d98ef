"""Every ```python block of a page runs, in order, as one program."""

import re
import subprocess
import sys

import pytest
from support.checkout import ROOT
from support.endpoint import Endpoint
from support.manual import pages, program

PAGES = pages(ROOT)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]*))?\)")


def text(page):
    return page.read_text(encoding="utf-8")


def named(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=named)
@pytest.mark.slow
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    (tmp_path / "page.py").write_text(program(page), encoding="utf-8")
    with Endpoint("Done.") as endpoint:
        for name, value in endpoint.env().items():
            monkeypatch.setenv(name, value)
        ran = subprocess.run(
            [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_the_links_on_a_page_lead_somewhere(page):
    for path, anchor in LINK.findall(FENCED.sub("", text(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor.startswith("checkrein."):  # made from a docstring, and checked by `make docs`
            continue
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.slow
def test_the_reference_shows_every_exported_name():
    """The site leaves out a name that has no docstring, and gives no warning."""
    import griffe  # only the `dev` extra has it

    package = griffe.load("checkrein", search_paths=[ROOT / "src"])
    paths = re.findall(r"^::: checkrein\.?(.*)", text(ROOT / "docs/reference.md"), re.MULTILINE)
    shown = [package[path] if path else package for path in paths]
    names = [module[name] for module in shown if module.is_module for name in module.exports]
    assert len(names) > 50
    assert [name.path for name in (*shown, *names) if not name.docstring] == []
