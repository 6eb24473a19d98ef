"""Commands for personal data: erasing and exporting a person, and the storage's key."""

import os
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from checkrein.cli import options as flag
from checkrein.cli.console import note, say, say_json
from checkrein.errors import StorageError, UsageError
from checkrein.state.principal import Principal

if TYPE_CHECKING:
    from checkrein.state.database import Database

User = Annotated[str, typer.Argument(metavar="USER", help="The principal's id.")]
Tenant = Annotated[str | None, typer.Option(help="The principal's tenant.")]


def erase(
    user: User, tenant: Tenant = None, storage: flag.Location = None, as_json: flag.AsJson = False
) -> None:
    """Erase a person's threads, and their name where they decided. Print a receipt."""
    with flag.open_storage(storage) as opened:
        receipt = opened.erase(Principal(user, tenant))
    if as_json:
        say_json(asdict(receipt))
        return
    say(
        f"Removed {receipt.threads} thread(s), with {receipt.tasks} task(s) and {receipt.actions} "
        f"action(s), and the name from {receipt.decisions} decision(s)."
    )
    for each in receipt.kept:
        say(f"Kept: {each}")
    if not receipt.threads and not receipt.decisions:
        note("Nothing of this person was found. Check the id, --tenant and --storage.")


def export(user: User, tenant: Tenant = None, storage: flag.Location = None) -> None:
    """Print what is stored about a person, as JSON."""
    with flag.open_storage(storage) as opened:
        found = opened.export(Principal(user, tenant))
    say_json(found)
    if not found["threads"] and not found["decisions"]:
        note("Nothing of this person was found. Check the id, --tenant and --storage.")


def encrypt(storage: flag.Location = None) -> None:
    """Encrypt a storage with the key in CHECKREIN_KEY. Stop its workers first."""
    from checkrein.state import keys

    key = _key_in(keys.VARIABLE)
    with closing(_connect(storage, upgrade=True)) as database:
        is_new = keys.encrypt(database, key)
        _scrub(database, "is encrypted")
    note(f"{database.name} {'is now' if is_new else 'was already'} encrypted with this key.")


def change_key(storage: flag.Location = None) -> None:
    """Replace the key in CHECKREIN_KEY by the one in CHECKREIN_NEW_KEY."""
    from checkrein.state import keys

    old, new = _key_in(keys.VARIABLE), _key_in("CHECKREIN_NEW_KEY")
    with closing(_connect(storage, upgrade=False)) as database:
        is_new = keys.change_key(database, old, new)
        _scrub(database, "has the new key")
    note(f"{database.name} {'now has' if is_new else 'already had'} the new key.")


def _key_in(variable: str) -> bytes:
    """A key is never a flag, which would show in the list of processes and the shell's history."""
    from checkrein.state.keys import checked_key

    if variable not in os.environ:
        raise UsageError(f"Set {variable} in the environment. Nothing was changed.")
    return checked_key(os.environ[variable], variable)


def _connect(location: str | None, *, upgrade: bool) -> "Database":
    from checkrein.state.database import connect

    return connect(location or flag.default_location(), create=not location, upgrade=upgrade)


def _scrub(database: "Database", state: str) -> None:
    if not database.scrub(rebuild=True):
        raise StorageError(
            f"{database.name} {state}, but its log keeps old copies while another program reads "
            "it. Stop that program, and run this command again."
        )
