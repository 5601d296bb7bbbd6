import shutil
import subprocess

import pytest

from tests.support.processes import ROOT, python

pytestmark = pytest.mark.slow

USE = "import fastfeed; assert len(list(fastfeed.FastFeed([[1, 2], [3, 4]], 1, device='cpu'))) == 2\n"


def test_it_imports_without_triton_and_loads_neither_transformers_nor_chats():
    script = f"""import sys; sys.modules["triton"] = None
{USE}
assert not {{"transformers", "accelerate", "lightning", "pytorch_lightning", "fastfeed.chat"}} & set(sys.modules)
import torch
assert "chats" in dir(fastfeed)
assert fastfeed.cross_entropy(torch.zeros(1, 2), torch.tensor([0])) > 0
try:
    fastfeed.FastFeed([[1, 2]], 1, backend="triton")
except ValueError as error:
    print(error)
"""
    assert "Triton is not installed" in python("-c", script)


def test_kernels_does_not_hide_the_package_that_transformers_imports():
    assert not (ROOT / "kernels/__init__.py").exists()


def test_it_installs_from_a_git_url_and_runs_read_only_outside_the_checkout(tmp_path):
    """pip builds a wheel on the way."""
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("fastfeed", "kernels"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for arguments in ("init", "add -A", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *arguments.split()], cwd=source, check=True, capture_output=True)
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, f"git+{source.as_uri()}")

    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fastfeed"}
    modules = {path.relative_to(source / "fastfeed") for path in (source / "fastfeed").rglob("*.py")}
    modules |= {path.relative_to(source) for path in (source / "kernels").glob("*.py")}
    assert modules == {path.relative_to(site / "fastfeed") for path in (site / "fastfeed").rglob("*.py")}
    assert "train" in python(site / "bin/fastfeed", "--help", cwd=tmp_path, PYTHONPATH=site)

    for folder in {path.parent for path in site.rglob("*.py")}:  # permissions would not stop root; a file does
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        (folder / "__pycache__").touch()
    nowhere = site / "fastfeed/__pycache__/home"
    script = USE + "print(fastfeed.__file__)"
    assert str(site) in python("-c", script, cwd=tmp_path, PYTHONPATH=site, HOME=nowhere, XDG_CACHE_HOME=nowhere)


def test_numba_compiles_once(tmp_path):
    script = USE + "print(sum(fastfeed.feed.permutation.shuffle.stats.cache_hits.values()))"
    assert [python("-c", script, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)] == ["0\n", "1\n"]
