"""Hashes JSON values. Stored ids are made with this, so it is part of the storage format."""

import hashlib
import json
from typing import Any


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
