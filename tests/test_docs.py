"""The manual's Python blocks run as written, and the README's runs from an installed package. Only budgets shrink."""

import pathlib
import re
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted(page.name for page in (ROOT / "docs").glob("*.md") if "```python" in page.read_text())
SHRINK = """
import functools, pyro.infer, pyro_dad as dad
def shrunk(job, **budget):
    return lambda *args, **options: job(*args, **{**options, **budget})
dad.fit = shrunk(dad.fit, seconds=None, steps=2)
dad.evaluate, dad.compare = shrunk(dad.evaluate, rollouts=4), shrunk(dad.compare, rollouts=2)
dad.baselines.roster._FIXED_STEPS = dad.baselines.roster._LONG_FIXED_STEPS = 2
pyro.infer.MCMC = shrunk(pyro.infer.MCMC, num_samples=8, warmup_steps=4)
"""


def blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


def run(code, directory, *prefix):
    (directory / "page.py").write_text("\n".join([*prefix, SHRINK, *code]))
    done = subprocess.run([sys.executable, "page.py"], cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, tmp_path):
    run(blocks(ROOT / "docs" / page), tmp_path, "import os; os.environ.update(MPLBACKEND='agg', OMP_NUM_THREADS='1')")


def test_the_readme_runs_from_a_built_wheel(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "pyro_dad", source / "pyro_dad")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed, source], check=True
    )
    prefix = f"import sys; sys.path.insert(0, {str(installed)!r}); import pyro_dad; print(pyro_dad.__file__)"
    output = run(blocks(ROOT / "README.md")[:1], tmp_path, prefix)
    assert output.startswith(str(installed))
    assert "nats" in output


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
