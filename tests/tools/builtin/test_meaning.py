"""Document search with an embedding model."""

import json
import math
import sys

import pytest
from langchain_core.embeddings import Embeddings

from checkrein import CheckreinError, ToolError
from checkrein.errors import UsageError
from checkrein.tools.builtin import document_search, index_documents

SMALL = "local:ibm-granite/granite-embedding-97m-multilingual-r2"
TOPICS = [("leave", "vacation"), ("salary", "money"), ("laptop", "computer")]


class Topics(Embeddings):
    """Knows a few synonyms, and notes what it was given."""

    def __init__(self, topics=TOPICS):
        self.topics, self.seen, self.is_down = topics, [], False

    def embed_documents(self, texts):
        self.seen += texts
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        if self.is_down:
            raise ConnectionError("no route")
        return [0.1, *(float(any(word in text.lower() for word in t)) for t in self.topics)]


@pytest.fixture(autouse=True)
def handbook(folder):
    (folder / "a.md").write_text(
        "# Leave\nYou have 25 days.\n# Salary\nIt is paid on the 28th.\n"
        "# Laptop\nThe model is XK-200."
    )


def first(search, query):
    return search.invoke({"query": query})["passages"][0]["section"]


def test_a_passage_is_found_by_its_meaning_or_by_its_words(folder):
    assert document_search(folder).invoke({"query": "vacation"})["passages"] == []
    search = document_search(folder, embeddings=Topics())
    assert first(search, "vacation") == "Leave"
    assert first(search, "XK-200") == "Laptop"


def test_a_part_number_counts_for_more_than_a_near_meaning(folder):
    search = document_search(folder, embeddings=Topics())
    assert first(search, "Tell me which money sum covers one brand new XK-200") == "Laptop"


def test_only_changed_passages_are_embedded_again(folder):
    index_documents(folder, embeddings=Topics())
    search = document_search(folder, embeddings=(model := Topics()))
    assert not [text for text in model.seen if "a.md" in text]
    (folder / "a.md").write_text("# Leave\nYou have 25 days.\n# Laptop\nIt is grey.")
    assert search.invoke({"query": "computer"})["passages"][0]["text"] == "It is grey."
    assert [text for text in model.seen if "a.md" in text] == ["a.md: Laptop\nIt is grey."]


def test_the_vectors_of_another_model_are_not_used(folder):
    index_documents(folder, embeddings=Topics())
    other = Topics([*reversed(TOPICS), ("which",)])
    assert first(document_search(folder, embeddings=other), "vacation") == "Leave"


def test_an_emptied_folder_finds_nothing(folder):
    search = document_search(folder, embeddings=Topics())
    (folder / "a.md").unlink()
    assert search.invoke({"query": "vacation"})["passages"] == []


def test_a_model_that_fails_is_named_as_the_cause(folder):
    search = document_search(folder, embeddings=(model := Topics()))
    model.is_down = True
    with pytest.raises(ToolError, match=r"embedding model failed.*no route"):
        search.invoke({"query": "vacation"})
    with pytest.raises(CheckreinError, match="embedding model failed"):
        document_search(folder, embeddings=model)


def test_a_model_that_cannot_be_used_is_a_clear_error(folder, tmp_path):
    with pytest.raises(UsageError, match="Give local or PROVIDER:NAME"):
        document_search(folder, embeddings="nobody:nothing")
    with pytest.raises(UsageError, match="cannot be loaded"):
        document_search(folder, embeddings=f"local:{tmp_path}")
    (tmp_path / "1_Pooling").mkdir()
    for name in ["config.json", "1_Pooling/config.json"]:
        (tmp_path / name).write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(UsageError, match="not a ModernBERT model"):
        document_search(folder, embeddings=f"local:{tmp_path}")


def test_without_the_extra_the_error_names_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.delitem(sys.modules, "checkrein.tools.builtin.encoder", raising=False)
    with pytest.raises(CheckreinError, match="'embeddings' extra"):
        document_search(folder, embeddings="local")


@pytest.mark.real
def test_a_local_model_finds_other_words_and_another_language(folder):
    search = document_search(folder, embeddings=SMALL)
    assert first(search, "How much vacation do I get?") == "Leave"
    assert first(search, "几号发工资？") == "Salary"


@pytest.mark.real
def test_the_local_model_gives_the_vectors_of_its_makers_library():
    from checkrein.tools.builtin.encoder import load_encoder

    texts = ["How much vacation do I get?", "几号发工资？"]
    vectors = load_encoder(SMALL.removeprefix("local:")).embed_documents(texts)
    starts = [value / math.hypot(*vector) for vector in vectors for value in vector[:3]]
    expected = [-0.0265, 0.0022, -0.0009, -0.0022, -0.0037, -0.0349]  # from sentence-transformers
    assert starts == pytest.approx(expected, abs=2e-4)
