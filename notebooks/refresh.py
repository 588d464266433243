"""Runs explore.ipynb, and stores its outputs in it. `make notebook` calls this."""

import base64
import io
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

NOTEBOOK = Path(__file__).with_name("explore.ipynb")


def compact(data):
    """Keeps one form of an output, and stores a picture as JPEG if that is much smaller."""
    if "text/html" in data or "image/png" in data:
        del data["text/plain"]
    if "image/png" in data:
        with Image.open(io.BytesIO(base64.b64decode(data["image/png"]))) as picture:
            picture.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=75, optimize=True)
        if 2 * len(jpeg := base64.b64encode(file.getvalue()).decode()) < len(data["image/png"]):
            del data["image/png"]
            data["image/jpeg"] = jpeg


def main():
    notebook = nbformat.read(NOTEBOOK, 4)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder)
    notebook.metadata = metadata  # The kernel adds facts about this machine.
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Progress, and the libraries' notices, go to standard error.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:
                compact(output.get("data", {}))
    nbformat.write(notebook, NOTEBOOK)


if __name__ == "__main__":
    main()
