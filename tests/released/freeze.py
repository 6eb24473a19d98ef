"""Freezes what a release promises, in a folder named for its version. Such files never change.

Run it on the code that is being released, with the PostgreSQL of `.ci/services.sh`:

    PYTHONPATH=tests python -m released.freeze
"""

import json
import re
import sqlite3
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

from released.desk import OFFICE_CASES, Desk, Office, contents
from released.interface import describe
from released.threads import fill
from support.manual import pages, program
from support.postgres import empty_database, sql

import checkrein
from checkrein import Storage
from checkrein.evals import replay

CHECKOUT = Path(checkrein.__file__).parents[2]
# The one change made by hand. The killed runs' leases have then lapsed by any clock.
LAPSE = "UPDATE rein_leases SET expires = 0"


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


def freeze_manual(folder):
    folder.mkdir()
    for page in pages(CHECKOUT):
        if code := program(page):
            name = "-".join(page.relative_to(CHECKOUT).with_suffix(".txt").parts)
            (folder / name).write_text(code, encoding="utf-8")


def freeze_interface(path):
    """A member counts as public if the manual or an example uses its name in code."""
    manual = "\n".join(page.read_text(encoding="utf-8") for page in pages(CHECKOUT))
    code = re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL)
    code += [file.read_text(encoding="utf-8") for file in CHECKOUT.glob("examples/**/*.py")]
    words = set(re.findall(r"\w+", " ".join(code)))
    listed = {
        name: entry
        for name, entry in describe().items()
        if name.startswith(("checkrein", "nodes")) or name.partition(".")[2] in words
    }
    write_json(path, listed)


def freeze_sqlite(path):
    write_json(path.with_suffix(".db.closed.json"), fill(str(path), f"{path}.host"))
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(LAPSE)
    for lock in path.parent.glob("*.lock"):  # the empty files that killed writes leave
        lock.unlink()
    with Storage(path) as storage:
        write_json(path.with_suffix(".db.json"), contents(storage))
        for thread in ("partly-decided", "unknown", *OFFICE_CASES):
            desk = (Office if thread in OFFICE_CASES else Desk)(storage, thread)
            replay(desk.agent, thread).save(path.parent / f"cases/{thread}.json")


def freeze_postgres(path):
    with empty_database() as address:
        write_json(path.with_suffix(".sql.closed.json"), fill(address, f"{path}.host"))
        sql(address, LAPSE)
        with Storage(address) as storage:
            write_json(path.with_suffix(".sql.json"), contents(storage))
        command = ["pg_dump", "--inserts", "--no-owner", "--no-privileges", address]
        dump = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    # Without comments, psql's own commands and settings, any client loads it into any version.
    path.write_text(re.sub(r"(?m)^(--.*|\\.*|SET .*|)\n", "", dump), encoding="utf-8")


if __name__ == "__main__":
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    release = Path(__file__).with_name(project["version"])
    release.mkdir()
    freeze_manual(release / "manual")
    freeze_interface(release / "interface.json")
    freeze_sqlite(release / "threads.db")
    freeze_postgres(release / "threads.sql")
