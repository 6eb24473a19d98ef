import re

import nbformat
import pytest
from nbclient import NotebookClient
from support.checkout import ROOT

pytestmark = pytest.mark.slow
FOLDER = ROOT / "notebooks"
each_notebook = pytest.mark.parametrize("number", [1, 2, 3, 4])


def read(number):
    [path] = FOLDER.glob(f"{number}-*.ipynb")
    return nbformat.read(path, as_version=4)


def shown(cells):
    """All the text in these cells' outputs."""
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    return "".join(o.get("text") or "".join(o.get("data", {}).values()) for o in outputs)


def real_stops(notebook):
    """How the traces in the real-model cells end. They must be the embedded model's."""
    real = shown(cell for cell in notebook.cells if "real-model" in cell.metadata.get("tags", ()))
    assert "SmolLM2" in real and "ScriptedModel" not in real
    return set(re.findall(r'class="rein-stop [^>]*>(\w+)', real))


@pytest.mark.real
@each_notebook
def test_a_notebook_runs_from_top_to_bottom_on_the_embedded_model(number):
    notebook = read(number)  # its cells assert what its prose claims
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": FOLDER}}).execute()
    # The date is in the prompt, so what a small model makes of a task can change by the day.
    assert real_stops(notebook) - {"model_error", "deadline"}


@each_notebook
def test_the_stored_outputs_come_from_one_whole_run_and_name_no_machine(number):
    notebook = read(number)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert "<svg" in shown(code)
    assert not re.findall(r"/(?:home|root|tmp|usr|work|Users)/|site-packages|src=", shown(code))
    assert real_stops(notebook) == {"answered"}


@each_notebook
def test_sections_open_in_chinese_and_links_lead_somewhere(number):
    for cell in read(number).cells:
        if cell.cell_type == "markdown":
            assert not re.findall(r"^#+ .*\n(?!\n> \*\*摘要\*\*：)", cell.source, re.MULTILINE)
            links = re.findall(r"\]\(([^)#]+)", cell.source)
            assert [link for link in links if not (FOLDER / link).exists()] == []
