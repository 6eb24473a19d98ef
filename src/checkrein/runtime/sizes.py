"""How large a reply, and the arguments of one call, may be."""

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
