"""Execute the notebooks, and store their outputs."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError
from traitlets.config import Config


def execute(path):
    """The executed notebook. Warnings name local files, so they are shown here and not kept."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # A kernel on TCP is open to other users of the machine, and warns of it.
        sockets = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{folder}/kernel"}
        config = Config({"KernelManager": sockets})
        NotebookClient(
            notebook, timeout=600, record_timing=False, coalesce_streams=True, config=config
        ).execute()
    for cell in notebook.cells:
        for warning in [out for out in cell.get("outputs", []) if out.get("name") == "stderr"]:
            print(warning.text, file=sys.stderr)
            cell.outputs.remove(warning)
    return notebook


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--check", action="store_true", help="execute, but rewrite nothing")
    arguments = parser.parse_args()
    failures = 0
    for path in arguments.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        start = time.perf_counter()
        try:
            notebook = execute(path)
        except (CellExecutionError, CellTimeoutError) as error:
            print(f"{path.name}: FAILED\n{error}", flush=True)
            failures += 1
            continue
        if not arguments.check:
            nbformat.write(notebook, path)
        print(f"{path.name}: ran in {time.perf_counter() - start:.0f} s", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
