"""The package as users get it, run outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tests import importing_from

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def modules(folder):
    return {str(path.relative_to(folder)) for package in folder.glob("fastbert*") for path in package.rglob("*.py")}


def test_a_wheel_from_a_git_url_prepares_and_pretrains(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    for git in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
        run("git", *git.split(), cwd=source)
    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, f"git+file://{source}")
    run(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    assert modules(site) == modules(source) | modules(source / "kernels")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "fastbert", "fastbert_kernels"}
    assert {path.parent.name for path in site.glob("*/py.typed")} == {"fastbert", "fastbert_kernels"}

    outside = {"cwd": tmp_path, "env": importing_from(site)}
    light = "import sys, fastbert.cli; assert not {'torch', 'deepspeed'} & set(sys.modules); print(fastbert.__file__)"
    assert run(sys.executable, "-c", light, **outside).startswith(str(site))
    (tmp_path / "text.txt").write_text("\n\n".join(" ".join(text.split()[:200]) for text in topics.values()))
    fastbert = site / "bin" / "fastbert"
    run(fastbert, "prepare", "text.txt", "--output=corpus", "--vocab_size=300", "--workers=1", **outside)
    flags = ["--data=corpus", "--output=run", "--model=tiny", "--steps=2", "--batch_size=4", "--recipe=fast"]
    results = run(fastbert, "pretrain", *flags, **outside)
    assert results.startswith('{"mlm_loss"') and (tmp_path / "run" / "model" / "model.safetensors").exists()
    assert json.loads((tmp_path / "run/model/config.json").read_text())["hidden_dropout_prob"] == 0.1
