"""Runs a notebook's first cell as Colab would, and imports jaxckpt without a restart.

Usage: python first_cell.py NOTEBOOK FILE_TO_UPLOAD
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from IPython.core.interactiveshell import InteractiveShell

notebook, upload = map(Path, sys.argv[1:])
files = SimpleNamespace(upload=lambda: {upload.name: upload.read_bytes()})
# JAX imports `output` when it finds itself in Colab.
sys.modules["google.colab"] = SimpleNamespace(files=files, output=None)

cells = json.loads(notebook.read_text())["cells"]
first_cell = next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
shell = InteractiveShell.instance()
shell.run_cell("import jax, numpy, pandas, pyarrow").raise_error()
shell.run_cell(first_cell).raise_error()
shell.run_cell("import jaxckpt; jaxckpt.save('saved', {'w': jax.numpy.ones(2)})").raise_error()

# A second run of the cell asks for no upload.
files.upload = None
shell.run_cell(first_cell).raise_error()
