"""A token estimate that needs no tokenizer and is right for Chinese."""

import string

_LETTERS = (string.ascii_letters + " ").encode()


def estimate_tokens(text: str) -> int:
    """Estimate the tokens of a text.

    One token is about four letters, under two digits or marks, or one Chinese character.
    """
    narrow = text.encode("ascii", "ignore")
    marks = len(narrow.translate(None, _LETTERS))
    return int((len(narrow) - marks) / 4 + marks * 0.6 + (len(text) - len(narrow))) + 1
