"""The application's imports run one way, and the layers and `fsconv info` need none of the extras."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fsconv.fields.options import flag, options_of
from fsconv.fields.preset import Recipe
from fsconv.fields.registry import PRESETS
from fsconv.training import options

ROOT = Path(__file__).parents[1]
LAYERS = ["data", "fields", "training", "cli"]  # each may import those before it
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for layer in LAYERS
    for path in (ROOT / "fsconv" / layer).rglob("*.py")
}


def imports_of(module):
    """The application's modules that it imports anywhere, in functions and for type checkers too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def test_no_imports_run_in_a_circle():
    graph = {module: imports_of(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_imports_run_downward_and_no_field_imports_another():
    def field(module):
        parts = MODULES[module].relative_to(ROOT).parts
        return parts[2] if parts[1] == "fields" and len(parts) > 3 else None

    for module in MODULES:
        for imported in imports_of(module):
            assert LAYERS.index(imported.split(".")[1]) <= LAYERS.index(module.split(".")[1]), module
            assert field(imported) in (None, field(module)) or module == "fsconv.fields.registry", module


def test_every_flag_that_a_message_names_is_a_keyword_in_python_too():
    owners = (
        *PRESETS.values(),
        Recipe,
        options.Shaping,
        options.Training,
        options.Evaluation,
        options.Prediction,
    )
    keywords = {name for owner in owners for name in options_of(owner)}
    flags = set(map(flag, keywords | {"preset", "out", "filters", "sweep", "tune", "init", "help"}))
    for module, path in MODULES.items():
        if not module.startswith("fsconv.cli"):
            text = path.read_text().replace("--no-", "--")
            assert set(re.findall(r"--[a-z][a-z0-9-]*", text)) <= flags, module


@pytest.fixture
def metadata(tmp_path):
    """A folder with the metadata that pip would install for today's pyproject.toml."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {re.match(r"\w+", each)[0] for each in project["dependencies"]} == {"torch", "numpy", "scipy"}
    assert {preset.extra for preset in PRESETS.values()} <= project["optional-dependencies"].keys()
    lines = ["Name: fsconv", *(f"Requires-Dist: {each}" for each in project["dependencies"])]
    for extra, requirements in project["optional-dependencies"].items():
        for each in requirements:
            lines.append(f'Requires-Dist: {each}{" and" if ";" in each else ";"} extra == "{extra}"')
    (tmp_path / "fsconv-0.dist-info").mkdir()
    (tmp_path / "fsconv-0.dist-info/METADATA").write_text("\n".join(lines))
    return tmp_path


WITHOUT_EXTRAS = """
import sys

sys.path.insert(0, sys.argv[1])
# torch itself brings filelock.
hidden = "matplotlib PIL pydantic safetensors sklearn tqdm soundfile soxr pysam triton cuda"
sys.modules.update(dict.fromkeys(hidden.split()))

import torch
import fsconv
from fsconv.cli import main

fsconv.Conv2d(2, 3, fsconv.shapes.cross(3))(torch.ones(1, 2, 5, 5)).sum().backward()
for line in "--help", "train --preset birdsong --help":
    try:
        main(line.split())
    except SystemExit as exit:
        assert exit.code == 0
assert main(["info"]) == 0
for line in "train data --preset gene --out m", "demo", "predict m data --out s.csv", "info m":
    assert main(line.split()) == 2
for call in lambda: fsconv.training.train, fsconv.shapes.cross(3).plot:
    try:
        call()
    except ImportError as error:
        print(error, file=sys.stderr)
"""


def test_without_extras_layers_run_and_each_other_feature_names_its_packages(metadata):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, metadata]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    commands = "matplotlib pillow pydantic safetensors scikit-learn tqdm"
    expected = [f"{commands} pysam", f"{commands} soundfile soxr", *[commands] * 3, "matplotlib pillow"]
    assert [line.partition("run: pip install ")[2] for line in done.stderr.splitlines()] == expected
