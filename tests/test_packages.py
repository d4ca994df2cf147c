"""The wheel, the source archive and a git URL, each installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from iclaudit.cli import main
from support import DIABETES, ROOT

pytestmark = pytest.mark.extra


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_of(path):
    with zipfile.ZipFile(path) as wheel:
        return {name for name in wheel.namelist() if ".dist-info/" not in name}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    junk = shutil.ignore_patterns(
        ".git", ".venv", ".*_cache", "runs", "build", "dist", "*.egg-info", "__pycache__", "bazel-*"
    )
    shutil.copytree(
        ROOT,
        folder / "source",
        ignore=lambda at, names: junk(at, names) - ({"runs"} if at != str(ROOT) else set()),
    )
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test"],
    ):
        run("git", *step, cwd=folder / "source")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source")
    return {
        "wheel": next(folder.glob("*.whl")),
        "archive": next(folder.glob("*.tar.gz")),
        "git": f"git+{(folder / 'source').as_uri()}",
    }


def test_the_wheel_and_the_archive_hold_what_they_should(sources):
    roots = {
        "pipeline/iclaudit": "iclaudit",
        "serving/iclaudit_serving": "iclaudit_serving",
        "configs": "iclaudit/configs",
    }
    expected = {
        f"{package}/{path.relative_to(ROOT / root).as_posix()}"
        for root, package in roots.items()
        for path in (ROOT / root).rglob("*.*")
        if path.suffix != ".pyc"
    }
    assert files_of(sources["wheel"]) == expected | {"iclaudit/CHANGELOG.md"}
    with tarfile.open(sources["archive"]) as archive:
        top = {name.split("/")[1] for name in archive.getnames() if "/" in name}
    assert top == {
        *(
            ".bazelignore",
            "BUILD",
            "CHANGELOG.md",
            "LICENSE",
            "MANIFEST.in",
            "MODULE.bazel",
            "Makefile",
            "PKG-INFO",
            "README.md",
            "constraints.txt",
            "pyproject.toml",
            "setup.cfg",
            "setup.py",
        ),
        *(
            "audit-only",
            "benchmarks",
            "configs",
            "docs",
            "examples",
            "iclaudit.egg-info",
            "pipeline",
            "serving",
            "tests",
        ),
    }


@pytest.mark.parametrize("source", ["wheel", "archive", "git"])
def test_an_install_runs_the_readmes_examples(sources, source, tmp_path):
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        sources[source],
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(
        sys.executable, "-c", "import iclaudit.configs as c; print(c.__file__)", **options
    )
    # The archive builds the same wheel, so a part of the examples is enough for it.
    flags = ["--no_study"] if source == "archive" else []
    run(sys.executable, ROOT / "tests" / "readme_examples.py", *flags, **options)


def test_the_audit_only_wheel_of_a_git_url_has_the_same_files_and_no_tensorflow(sources, tmp_path):
    # Older versions of pip take a name before a URL only if the URL has a host.
    with_host = sources["git"].replace("file://", "file://localhost")
    url = f"iclaudit-audit @ {with_host}#subdirectory=audit-only"
    flags = ["--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path]
    run(sys.executable, "-m", "pip", "wheel", *flags, url)
    (light,) = tmp_path.glob("iclaudit_audit-*.whl")
    assert files_of(light) == files_of(sources["wheel"])
    with zipfile.ZipFile(light) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        needs = re.findall(r"^Requires-Dist: ([\w-]+)", wheel.read(name).decode(), re.M)
    assert "scikit-learn" in needs
    assert not [name for name in needs if re.match("tensor|keras|grpc", name)]


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("language", ["audit", DIABETES, "--label=sex", "--model=hf:any"]),
        ("tabular", ["audit", DIABETES, "--label=sex", "--model=tabicl:TabICLClassifier"]),
        ("torch", ["audit", DIABETES, "--label=sex", "--model=needs_torch:Model"]),
        ("cluster", ["run", "--config=smoke", "--ray_address=127.0.0.1:0"]),
    ],
)
def test_a_missing_extra_is_named_with_its_command(extra, command, monkeypatch, tmp_path, capsys):
    (tmp_path / "needs_torch.py").write_text("import torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for package in ("torch", "tabicl", "ray"):
        monkeypatch.setitem(sys.modules, package, None)
    assert main.run(list(map(str, command))) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err
