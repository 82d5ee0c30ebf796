"""The benchmarks are too slow to run in CI, so check that they still import."""

import importlib
import pkgutil
import re
from pathlib import Path

import benchmarks


def test_benchmarks_import_and_match_documented_list():
    modules = {
        importlib.import_module(f"benchmarks.{module_info.name}")
        for module_info in pkgutil.iter_modules(benchmarks.__path__)
    }
    pages = "".join(page.read_text("utf-8") for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    documented_names = set(re.findall(r"python -m (benchmarks\.\w+)", pages))
    assert documented_names == {module.__name__ for module in modules if hasattr(module, "main")}
