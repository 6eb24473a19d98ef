"""python -m benchmarks.speed [PART ...] [--chart FILE.svg]"""

import argparse
import asyncio
import json
from typing import Any

from benchmarks.speed import chats, footprint, load, overheads
from benchmarks.speed.contenders import BARE, CONTENDERS, OURS
from benchmarks.speed.rounds import cpu_per_round, interleaved, stored

LENGTHS = {1: 5, 10: 5, 100: 5, 500: 1}  # rounds, and how often each contender runs them


def rounds(chart: str | None) -> dict[str, Any]:
    for name in CONTENDERS:
        cpu_per_round(name, 50)  # imports and caches
    table = {
        length: dict(
            zip(CONTENDERS, interleaved([(c, length) for c in CONTENDERS], n), strict=True)
        )
        for length, n in LENGTHS.items()
    }
    if chart:
        draw(table, chart)
    return {
        name: {n: f"{row[name]:.2f} ms, {row[name] / row[BARE]:.2f}" for n, row in table.items()}
        for name in CONTENDERS
    }


def growth() -> dict[str, Any]:
    at_50, at_500 = interleaved([(OURS, 50), (OURS, 500)], 3)
    return {
        "500 against 50": at_500 / at_50,
        "5,000 against 50": cpu_per_round(OURS, 5000) / at_50,
    }


def draw(table: dict[int, dict[str, float]], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(table), figsize=(10, 2.9), sharey=True)
    for panel, (length, row) in zip(panels, table.items(), strict=True):
        colours = ["#1a6fb0" if name == OURS else "#b4bcc4" for name in row]
        panel.bar_label(panel.barh(list(row), list(row.values()), color=colours), fmt=" %.1f")
        panel.set(title=f"{length} round{'s' * (length > 1)}", xlabel="ms of CPU per round")
        panel.margins(x=0.18)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--chart")
    parser.add_argument("--runs", type=int, default=1000, help="that are started at once")
    parser.add_argument("--turns", type=int, default=300, help="of the long chat")
    given = parser.parse_args()
    parts = {
        "rounds": lambda: rounds(given.chart),
        "growth": growth,
        "write": footprint.one_write,
        "quota": overheads.quota,
        "guard": overheads.guard,
        "stored": lambda: {length: stored(length) for length in (50, 500, 1000)},
        "parallel": load.parallel_calls,
        "concurrent": lambda: asyncio.run(load.concurrent_runs(given.runs)),
        "chat": lambda: chats.cpu_per_turn(given.turns),
        "document": chats.whole_document,
        "huge": load.huge_result,
        "life": lambda: load.long_life(10_000),
        "help": load.help_seconds,
    }
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no part {min(unknown)!r}; there are {', '.join(parts)}")
    for name in given.parts or parts:
        figures = json.loads(json.dumps(parts[name]()), parse_float=lambda x: round(float(x), 2))
        print(name, json.dumps(figures, indent=1), flush=True)


main()
