"""A module imports only from its own layer or the layers below it."""

import ast
import subprocess
import sys
from pathlib import Path

import aedfast

LAYERS = [
    "__init__ __main__",
    "cli",
    "review",
    "report",
    "evaluation",
    "detector encoder",
    "training output search",
    "methods",
    "detection",
    "features mil",
    "_parallel",
    "labels",
    "audio gmm",
    "_utils",
    "_serialization _core",
    "types exceptions __version__",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def list_imported_names(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_modules_import_only_lower_layers():
    root = Path(aedfast.__file__).parent
    upward = []
    for path in root.rglob("*.py"):
        package = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for name in list_imported_names(node):
                if name.startswith("aedfast.") and DEPTH[name.split(".")[1]] < DEPTH[package]:
                    upward.append(f"{path.relative_to(root)} imports {name}")
    assert upward == ["types.py imports aedfast.report.plot.plot_timeline"]  # Timeline.plot


def test_every_public_name_loads():
    assert [getattr(aedfast, name).__name__ for name in aedfast.__all__] == aedfast.__all__


def test_default_training_imports_neither_scikit_learn_nor_scipy():
    code = """
import sys, aedfast, numpy as np
sounds = [(np.sin(np.arange(8000) * (1 + n % 2) + n), 16000) for n in range(6)]
aedfast.Detector(n_steps=2, n_synthetic=2).fit(sounds, ["a", "b"] * 3)
sys.exit(", ".join({"sklearn", "scipy"} & {*sys.modules}) or 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
