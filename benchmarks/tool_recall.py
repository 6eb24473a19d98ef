"""How often the tools that a task needs are among the first found, with all BFCL tools pooled.

Usage: python benchmarks/tool_recall.py FOLDER

FOLDER holds Berkeley Function Calling Leaderboard cases as JSON Lines, each with its
`question`, `function` and `ground_truth`.
"""

import json
import sys
import time
from pathlib import Path

from checkrein.tools.declaration.lint import description_warning, duplicate_warnings
from checkrein.tools.search.catalog import ToolIndex


def main(folder: Path) -> None:
    lines = [line for path in sorted(folder.glob("*.jsonl")) for line in path.open("rb")]
    cases = [json.loads(line) for line in lines]
    if not cases:
        sys.exit(f"No BFCL cases (*.jsonl) in {folder}.")
    # A name with several definitions keeps its first, as a name can be registered only once.
    tools = {spec["name"]: spec for case in reversed(cases) for spec in case["function"]}
    started = time.perf_counter()
    index = ToolIndex(list(tools.values()))
    built = time.perf_counter()
    ranked = [
        (
            {name for call in case["ground_truth"] for name in call},
            index.search(" ".join(turn["content"] for turn in case["question"][0]), tools, 20),
        )
        for case in cases
        if case["ground_truth"]
    ]
    searched = time.perf_counter()
    print(f"{len(tools)} tools, {len(ranked)} tasks")
    print(f"build {built - started:.3f} s, search {(searched - built) / len(ranked) * 1e3:.2f} ms")
    for limit in (1, 5, 10, 20):
        hits = [(len(needed & set(found[:limit])), len(needed)) for needed, found in ranked]
        recall = sum(hit for hit, _ in hits) / sum(total for _, total in hits)
        complete = sum(hit == total for hit, total in hits) / len(hits)
        print(
            f"top {limit:2}: {recall:.1%} of needed tools, all of them in {complete:.1%} of tasks"
        )

    started = time.perf_counter()
    duplicate_warnings(list(tools.values()))
    print(f"near-duplicate check {time.perf_counter() - started:.3f} s")
    vague = [name for name, spec in tools.items() if description_warning(name, spec["description"])]
    print(f"descriptions called vague: {len(vague)}")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
