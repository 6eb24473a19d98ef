"""Whether finding an origin costs the same in a long thread as in a short one.

    python benchmarks/origins.py [postgresql://...]

In each turn the user names a new colleague, and the model lists ten files and sends one to that
colleague. The look-ups are then timed in both threads in turn, each in a storage of its own if
that is SQLite. The last lines are for the scans of text, where linear time gives a ratio near 4.
"""

import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from statistics import median

from checkrein import Agent, Storage, tool
from checkrein.runtime.sizes import MAX_CHARACTERS
from checkrein.state.addresses import addresses, is_part_of, pieces, stands_whole
from checkrein.state.origins import OriginIndex
from checkrein.testing import ScriptedModel, call

TURNS = (50, 500)
FRAGMENTS = ("word ", "a", "a.", "1.", "é", "张", "a@", "-", "](", "]: ", 'src="', "http://", "&#")
LOOKUPS: dict[str, Callable[[OriginIndex], bool]] = {
    "the user's first words": lambda index: index.user_said("colleague0@corp.example"),
    "the first trusted field": lambda index: index.field("file-0", "file")[0] is not None,
    "a value with no origin": lambda index: not index.user_said("eve@corp.example"),
}


def thread_of(turns: int, storage: Storage) -> OriginIndex:
    numbers, thread = count(), secrets.token_hex(8)

    @tool(effect="read", outside=True, trusted_fields={"id": ["file"]})
    def list_files() -> list[dict[str, str]]:
        """List the newest files of the drive."""
        return [{"id": f"file-{next(numbers)}"} for _ in range(10)]

    @tool(effect="write", targets=["to", "file"])
    def send(to: str, file: str) -> str:
        """Send one file to a colleague."""
        return "sent"

    people = [f"colleague{turn}@corp.example" for turn in range(turns)]
    script = [
        reply
        for turn, person in enumerate(people)
        for reply in (call("list_files"), call("send", to=person, file=f"file-{turn}0"), "Sent.")
    ]
    script[1] = call("send", to=people[0], file="file-0")
    model = ScriptedModel(script, keep_requests=False)
    agent = Agent(model, [list_files, send], writes="allow", storage=storage, window=4_000)
    for person in people:
        assert agent.run(f"Send the newest file to {person}.", thread_id=thread).stop == "answered"
    return OriginIndex(storage._database, thread)


def seconds(lookup: Callable[[OriginIndex], bool], index: OriginIndex) -> float:
    started = time.perf_counter()
    assert lookup(index)
    return time.perf_counter() - started


def scan(text: str) -> float:
    started = time.process_time()
    pieces(text), [*addresses(text)], stands_whole(text[:20], text), is_part_of(text[:20], text)
    return time.process_time() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        places = [sys.argv[1] if sys.argv[1:] else f"{folder}/{turns}.db" for turns in TURNS]
        threads = [thread_of(n, Storage(place)) for n, place in zip(TURNS, places, strict=True)]
        for name, lookup in LOOKUPS.items():
            rounds = [[seconds(lookup, index) for index in threads] for _ in range(200)]
            short, long = (median(times) * 1_000 for times in zip(*rounds, strict=True))
            print(f"{name:26} {short:6.2f} ms {long:6.2f} ms   ratio {long / short:4.2f}")
    for fragment in () if sys.argv[1:] else FRAGMENTS:
        times = MAX_CHARACTERS // len(fragment)
        short, long = scan(fragment * (times // 4)), scan(fragment * times)
        print(f"{fragment!r:26} {long:6.2f} s   ratio {long / short:4.1f}", flush=True)


if __name__ == "__main__":
    main()
