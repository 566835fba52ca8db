"""Importing and installing."""

import doctest
import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import gen_stiefel

ROOT = Path(__file__).parents[1]
LAYERS = [
    "backend",
    "geometry",
    "overlaps",
    "manifolds",
    "optim",
    "solver",
    "layers",
    "nn",
    "testing",
    "experiments",
]


def test_the_import_is_silent_and_light():
    program = "import gen_stiefel, sys; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-W", "error", "-c", program], text=True)
    extras = {"gen_stiefel.experiments", "gen_stiefel.testing", "hypothesis", "torchvision", "tyro"}
    assert not extras & set(output.split())


def test_geoopt_works_whole_and_torch_is_left_as_it_was():
    program = """
import torch
before = dict(vars(torch.jit))
import gen_stiefel, geoopt
root = geoopt.linalg.sym_sqrtm(torch.tensor([[5.0, 4.0], [4.0, 5.0]]))
torch.testing.assert_close(root, torch.tensor([[2.0, 1.0], [1.0, 2.0]]))
assert vars(torch.jit) == before
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_every_package_that_we_import_is_declared():
    def canonical(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    extras = {"experiments": "recipes", "recipes": "recipes", "testing": "testing"}
    declared, owners = metadata.requires("gen-stiefel"), metadata.packages_distributions()
    sources = [*ROOT.glob("gen_stiefel/**/*.py"), *ROOT.glob("recipes/*.py")]
    ours = {"gen_stiefel", *sys.stdlib_module_names, *(p.stem for p in ROOT.glob("recipes/*.py"))}
    for path in sources:
        extra = next((extras[part] for part in path.relative_to(ROOT).parts if part in extras), "")
        allowed = {canonical(r) for r in declared if "extra" not in r or f"'{extra}'" in r}
        imports = re.findall(
            r"(?m)^\s*(?:import (\w+)|from (\w+)\S* import)", path.read_text("utf-8")
        )
        for module in {"".join(names) for names in imports} - ours:
            assert allowed & set(map(canonical, owners[module])), f"{path} imports {module}"


def test_the_version_is_the_changelogs_latest():
    latest = re.search(r"## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
    assert gen_stiefel.__version__ == metadata.version("gen-stiefel") == latest


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    source = "".join(
        path.read_text("utf-8") for path in (ROOT / "gen_stiefel" / layer).rglob("*.py")
    )
    imported = set(re.findall(r"^\s*(?:from|import) gen_stiefel\.(\w+)", source, re.MULTILINE))
    assert imported <= {"_geoopt", *LAYERS[: LAYERS.index(layer) + 1]}


def test_no_two_modules_share_a_name():
    names = [path.name for path in (ROOT / "gen_stiefel").rglob("[a-z]*.py")]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("layer", LAYERS[1:-1])
def test_only_the_backend_knows_of_devices(layer):
    for path in (ROOT / "gen_stiefel" / layer).rglob("*.py"):
        assert not re.search(r"\.is_(cpu|cuda)\b|torch\.(cuda|backends)", path.read_text("utf-8"))


@pytest.mark.parametrize(
    "module",
    [
        "manifolds.stiefel",
        "manifolds.sphere",
        "optim.sgd",
        "solver.minimization",
        "layers.convert",
        "nn.orthogonal",
        "nn.lipschitz",
        "nn.whitening",
    ],
)
def test_docstring_examples(module):
    module = importlib.import_module(f"gen_stiefel.{module}")
    results = doctest.testmod(module, extraglobs={"torch": importlib.import_module("torch")})
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize(
    "page",
    [
        p
        for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        if "```python" in p.read_text("utf-8")
    ],
    ids=lambda page: page.name,
)
def test_the_manuals_examples(page, tmp_path, monkeypatch):
    """The blocks of a page run in order, in one namespace, with their own assertions."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)


def test_each_equation_names_a_function_that_exists():
    text = (ROOT / "docs" / "mathematics.md").read_text("utf-8")
    homes = re.findall(rf"`((?:{'|'.join(LAYERS)})\.[\w.]+)`", text)
    assert len(homes) > 10
    assert all(callable(pkgutil.resolve_name(f"gen_stiefel.{home}")) for home in homes)


def test_the_command_runs_from_a_built_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "gen_stiefel" / "py.typed").exists()
    assert "gen-stiefel =" in next(site.glob("*.dist-info/entry_points.txt")).read_text()

    command = [sys.executable, "-m", "gen_stiefel", "train", "--epochs", "1", "--out", "run"]
    environment = {**os.environ, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["test_error"] < 0.5  # the whole demo is test_command.py's
    assert result["constraint_error"] < 1e-5
