"""An operator's wrong argument gets an error that names it, and never looks like a broken file."""

import pytest

from checkrein import CheckreinError, Guard, Principal, Storage, StorageError

WRONG = {
    "action_id": lambda storage: storage.settle(object(), done=True),
    "by": lambda storage: storage.settle("a", done=True, by=5),
    "tool": lambda storage: storage.actions(tool=print),
    "halt": lambda storage: storage.halt(print),
    "unhalt": lambda storage: storage.unhalt(print),
    "older_than": lambda storage: storage.prune(5),
    "tenant": lambda storage: storage.pending(tenant=Principal("ann", "north")),
    "deps_for": lambda storage: Guard([], storage=storage).recover(deps_for=5),
}


@pytest.mark.parametrize("name", WRONG)
def test_an_argument_of_the_wrong_type_is_named(name):
    with Storage(None) as storage, pytest.raises(CheckreinError, match=name) as raised:
        WRONG[name](storage)
    assert not isinstance(raised.value, StorageError)
