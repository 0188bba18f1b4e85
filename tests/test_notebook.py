import json
import sys

from ensemblab.study import Study
from studies import REPOSITORY, run

SMALL = ["seeds=[1]", "trial={epochs: 3, images: 32}", "skip=[swa,fge]", "ste.models=[]"]


def test_the_notebook_leads_to_a_report_the_kl_curves_and_an_exported_model(tmp_path):
    notebook = json.loads((REPOSITORY / "notebooks" / "quickstart.ipynb").read_bytes())
    settings = next(cell for cell in notebook["cells"] if cell["source"][0].startswith("SOURCE"))
    settings["source"].append(f"\nSETTINGS = {SMALL!r}")
    (tmp_path / "small.ipynb").write_text(json.dumps(notebook))
    command = [sys.executable, "-m", "IPython", "small.ipynb"]
    output = run(Study.at(tmp_path), *command, ENSEMBLAB_MIRROR="off", IPYTHONDIR=str(tmp_path)).stdout
    assert "display.HTML object" in output
    assert "display.Image object" in output
    assert "model.pt2" in output.splitlines()[-1]
