"""The pages of the manual, and the program that each one's ```python blocks make."""

import os
import re
import runpy
import shutil
import traceback

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def pages(root):
    return sorted(
        [*root.glob("*.md"), *root.glob("docs/**/*.md"), *root.glob("examples/**/README.md")]
    )


def program(page):
    return "\n".join(BLOCK.findall(page.read_text(encoding="utf-8")))


def run_program(file, folder, environment):
    """Takes this process over. Gives the traceback if the program fails."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    try:
        runpy.run_path(shutil.copy(file, "page.py"), run_name="__main__")
    except BaseException:
        return traceback.format_exc()
    return None
