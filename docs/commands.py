"""An MkDocs hook that adds the help of every command to commands.md."""

import re
import subprocess
import sys
from typing import Any


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "commands.md":
        return markdown
    command = [sys.executable, "-m", "typer", "checkrein.cli", "utils", "docs", "--name=checkrein"]
    generated = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return markdown + "\n" + re.sub(r"(?m)^# ", "## ", generated)
