"""PyInstaller spec for the one-file binary. It is built from the installed wheel, which contains all data files."""

import sys

from PyInstaller.utils.hooks import collect_data_files, copy_metadata

# These packages read their version from package metadata on import.
metadata = [*copy_metadata("genai-prices", recursive=True), *copy_metadata("mcp", recursive=True)]
semantic_extra = ["huggingface_hub", "numpy", "onnx", "onnxruntime", "safetensors", "tokenizers"]

analysis = Analysis(
    ["binary.py"],
    datas=[*collect_data_files("acsd"), *metadata],
    excludes=[*semantic_extra, "readline", "setuptools", "tkinter"],
)
EXE(
    PYZ(analysis.pure),
    analysis.scripts,
    analysis.binaries,
    analysis.datas,
    name="acsd",
    strip=sys.platform == "linux",
)
