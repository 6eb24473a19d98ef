"""How often document search gives the right passage.

Usage: python benchmarks/searching.py tuning|held-out [EMBEDDINGS]

`search/` has a folder of documents for each language, and questions that name the one section
that answers them. A model wrote and labelled all of it. Tune only on the tuning questions.
Set XDG_CACHE_HOME to an empty folder to time the indexing.
"""

import csv
import statistics
import sys
import time
from pathlib import Path

from checkrein.tools.builtin import document_search

DATA = Path(__file__).parent / "search"


def main(questions: str, embeddings: str | None = None) -> None:
    for language in ["en", "zh"]:
        started = time.process_time()
        search = document_search(DATA / language, passages=5, embeddings=embeddings)
        indexing = time.process_time() - started
        with (DATA / f"{language}-{questions}.tsv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        ranks, times = [], []
        for row in rows:
            started = time.process_time()
            passages = search.invoke({"query": row["question"]})["passages"]
            times.append(time.process_time() - started)
            sections = [passage["section"].rpartition(" > ")[2] for passage in passages]
            ranks.append(sections.index(row["section"]) if row["section"] in sections else 5)
        found = ", ".join(f"{sum(rank < n for rank in ranks)} in the first {n}" for n in (1, 3, 5))
        print(f"{language}: of {len(rows)} questions, {found}")
        print(f"    CPU: {indexing:.1f} s to index, {statistics.median(times):.3f} s a search")


if __name__ == "__main__":
    main(*sys.argv[1:])
