import os
import subprocess
import sys

import pytest

from checkrein.errors import UsageError
from checkrein.tools.builtin import document_search, index, index_documents

POLICY = """\
# Returns
## Kettles
They can be returned within 45 days.
## Toasters
They can be returned within 14 days.
# Shipping
Delivery takes 3 days.
"""


@pytest.fixture
def search(folder):
    (folder / "policy.md").write_text(POLICY)
    (folder / "中文").mkdir()
    (folder / "中文" / "售后.txt").write_text("电水壶可在三十天内退\n货。", "gb18030")
    (folder / "中文" / "宠物.txt").write_text("店内不可带猫和狗。", "utf-16")
    tool = document_search(folder)
    return lambda query: tool.invoke({"query": query})


def test_a_question_finds_its_passage_with_source_and_headings(search):
    assert search("Within how many days can I return a kettle?")["passages"][0] == {
        "source": "policy.md",
        "section": "Returns > Kettles",
        "text": "They can be returned within 45 days.",
    }


@pytest.mark.parametrize(
    ("query", "source"),
    [
        ("水壶多少天内可以退货？", "中文/售后.txt"),
        ("退货", "中文/售后.txt"),
        ("猫", "中文/宠物.txt"),
    ],
)
def test_chinese_words_of_any_length_are_found(search, query, source):
    assert [passage["source"] for passage in search(query)["passages"]] == [source]


@pytest.mark.parametrize("query", ["zebra", "明天上海会下雨", '" OR * NEAR( -', "what is it"])
def test_an_unrelated_query_finds_nothing(search, query):
    assert search(query)["passages"] == []


def test_edits_and_deletions_show_in_the_next_search(search, folder):
    (folder / "policy.md").write_text("Kettles: 60 days.")
    assert [p["text"] for p in search("kettle toaster")["passages"]] == ["Kettles: 60 days."]
    (folder / "policy.md").unlink()
    assert search("kettle")["passages"] == []


def test_only_changed_files_are_read_again(search, folder):
    assert index_documents(folder).read == 0
    (folder / "new.md").write_text("New.")
    assert str(index_documents(folder)) == "4 documents (1 newly indexed)"


def test_skipped_files_are_named_with_the_reason_every_time(search, folder, tmp_path):
    (folder / "warranty.wps").write_text("x")
    (folder / "binary.txt").write_bytes(bytes(range(256)))
    (folder / "empty.md").touch()
    (folder / ".env").write_text("zebra")
    (tmp_path / "outside.md").write_text("zebra")
    (folder / "link.md").symlink_to(tmp_path / "outside.md")
    os.mkfifo(folder / "pipe.txt")
    assert index_documents(folder).skipped == index_documents(folder).skipped
    assert index_documents(folder).skipped == {
        "binary.txt": "it is not text in a known encoding; save it as UTF-8",
        "empty.md": "it is empty",
        "link.md": "it is a link that leads outside the folder",
        "pipe.txt": "it is not a regular file",
        "warranty.wps": ".wps files are not read; save it as .docx",
    }
    assert search("zebra")["passages"] == []
    assert list(search("kettle warranty")["skipped"]) == ["warranty.wps"]
    assert "skipped" not in search("kettle")


def test_a_missing_folder_is_a_clear_error(folder):
    with pytest.raises(UsageError, match="nowhere does not exist"):
        document_search(folder / "nowhere")


def test_the_index_is_private_and_outside_the_folder(search, folder, cache):
    [stored] = cache.rglob("*.db")
    assert stored.stat().st_mode & 0o077 == stored.parent.stat().st_mode & 0o077 == 0
    assert sorted(path.name for path in folder.iterdir()) == ["policy.md", "中文"]


@pytest.mark.parametrize("damage", [lambda p: p.write_bytes(b"junk" * 999), lambda p: p.unlink()])
def test_a_damaged_index_is_rebuilt(search, cache, damage):
    damage(*cache.rglob("*.db"))
    assert search("kettle")["passages"]


def test_a_folder_that_the_first_release_indexed_is_read_again(folder, monkeypatch):
    (folder / "a.md").write_text("Kettles.")
    with monkeypatch.context() as patch:
        patch.setattr(index, "FORMAT", 1)
        index_documents(folder)
    assert index_documents(folder).read == 1
    assert document_search(folder).invoke({"query": "kettle"})["passages"]


def test_search_works_without_a_usable_cache(folder, cache):
    cache.write_text("a file where the folder should be")
    (folder / "a.md").write_text("Kettles.")
    assert document_search(folder).invoke({"query": "kettle"})["passages"]


def test_an_interrupted_indexing_goes_on_where_it_stopped(folder, monkeypatch):
    monkeypatch.setattr(index, "_BATCH_SECONDS", -1)
    for number in range(5):
        (folder / f"{number}.md").write_text("Text.")

    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index_documents(folder, interrupt)
    assert str(index_documents(folder)) == "5 documents (3 newly indexed)"


@pytest.mark.slow
def test_processes_can_index_one_folder_at_once(folder):
    for number in range(300):
        (folder / f"{number}.md").write_text(f"Part p{number}.")
    code = (
        "import sys; from checkrein.tools.builtin import index_documents; print(flush=True); "
        "sys.stdin.read(); print(index_documents(sys.argv[1]).files)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", code, folder], **pipes) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    for racer in racers:
        with racer:
            assert racer.stdout.read() == b"300\n"
    assert len(index.Index(folder).search("p7")) == 1
