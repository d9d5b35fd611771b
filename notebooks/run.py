"""Run the notebooks from top to bottom. One whose public data is not under `JAXML_DATA` is skipped."""

import argparse
import os
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent


def run(file, keep):
    notebook, start = nbformat.read(file, 4), time.perf_counter()
    for name in notebook.metadata.get("needs", []):
        if not (Path(os.environ.get("JAXML_DATA", FOLDER / "data")) / name).exists():
            return f"skipped: it needs {name} in the folder that JAXML_DATA names"
    NotebookClient(notebook, timeout=900, record_timing=False, resources={"metadata": {"path": FOLDER}}).execute()
    for cell in notebook.cells:
        if "outputs" in cell:  # progress bars and warnings describe the machine that ran it
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    if keep:
        nbformat.write(notebook, file)
    return f"{time.perf_counter() - start:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")), help="by default all")
    parser.add_argument("--keep", action="store_true", help="write the new outputs into the notebooks")
    args = parser.parse_args()
    if "JAXML_DATA" in os.environ:
        os.environ["JAXML_DATA"] = os.path.abspath(os.environ["JAXML_DATA"])
    for file in args.files:
        print(f"{file.name}: {run(file, args.keep)}", flush=True)
