"""Packaging. pipeline/ and serving/ are source roots, and configs/ installs as iclaudit.configs.

audit-only/setup.py reads this file, to package the same code without TensorFlow.
"""

import runpy
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
PACKAGE = runpy.run_path(str(ROOT / "pipeline/iclaudit/support/package.py"))

AUDIT_REQUIRES = [
    "absl-py>=2.1",
    "filelock>=3.14",
    "Jinja2>=3.1",
    "joblib>=1.3",
    "lazy-loader>=0.4",
    "matplotlib>=3.8",
    "numpy>=2",
    "openpyxl>=3.1.5",
    "pandas>=3.0.1",
    "psutil>=5.9",
    "pyarrow>=16",
    "pydantic>=2.10,<3",
    "rich>=13",
    "scikit-learn>=1.6",
    "scipy>=1.13",
    "typing-extensions>=4.12",
]
STUDY_REQUIRES = [
    "cheroot>=10",
    "grpcio>=1.62",
    "grpcio-health-checking>=1.62",
    "keras>=3.15,<4",
    "numpy<2.6",  # TensorFlow 2.22 fails to import with 2.6.
    "prometheus-client>=0.22",
    "PyYAML>=6.0.1",
    "setuptools>=70",  # TensorFlow Probability imports distutils, which Python 3.12 dropped.
    "tensorboard>=2.22",
    "tensorflow>=2.22,<3",
    "tensorflow-probability[tf]>=0.25",
    "tensorflow-serving-api>=2.20",
    "Werkzeug>=3",
]
# Before 2.10, a checkpoint could run code despite `weights_only` (CVE-2026-24747).
TORCH = ["torch>=2.10", "transformers>=5"]
LANGUAGE = ["openai>=2", *TORCH]
EXTRAS = {
    "text": ["keras-hub>=0.32", "keras<3.16", "huggingface-hub", "safetensors"],
    "cluster": ["ray>=2.40"],
    "torch": TORCH,
    "language": [*LANGUAGE, "sentence-transformers>=6"],
    "tabular": ["tabicl>=2.2", "tabpfn>=9.2", "torch>=2.10"],
    "dev": [
        *LANGUAGE,
        "build",
        "catboost",
        "gguf",
        "import-linter",
        "ipykernel",
        "langchain-core",
        "lightgbm",
        "mypy",
        "nbclient",
        "pytest",
        "pytest-xdist",
        "ruff",
        "types-PyYAML",
        "uv",
        "xgboost-cpu; sys_platform != 'darwin'",
        "xgboost; sys_platform == 'darwin'",
    ],
}


class BuildWithChangelog(build_py):
    """Copies CHANGELOG.md into the package, so that an installed copy has its upgrade steps."""

    def run(self) -> None:
        """Build the packages as usual, and then add the changelog."""
        super().run()
        if not self.editable_mode:
            self.copy_file(ROOT / "CHANGELOG.md", Path(self.build_lib, "iclaudit"))


def shared_arguments(root: str) -> dict[str, object]:
    """Return the arguments of `setup` that both distributions have in common.

    Args:
        root: The path from the calling setup.py to the repository's root. setuptools takes only
            relative paths.
    """
    return {
        "version": PACKAGE["VERSION"],
        "long_description": (ROOT / "README.md").read_text(encoding="utf-8"),
        "long_description_content_type": "text/markdown",
        "license": "Apache-2.0",
        "python_requires": ">=3.11,<3.14",
        "packages": [*find_packages(ROOT / "pipeline"), "iclaudit.configs", "iclaudit_serving"],
        "package_dir": {
            "iclaudit": Path(root, "pipeline/iclaudit").as_posix(),
            "iclaudit.configs": Path(root, "configs").as_posix(),
            "iclaudit_serving": Path(root, "serving/iclaudit_serving").as_posix(),
        },
        "package_data": {
            "": ["py.typed", "*.pyi", "*.yaml", "*.html", "*.txt"],
            "iclaudit.study.zoo": ["*.json", "*/*.json", "*/*.h5"],
        },
        "cmdclass": {"build_py": BuildWithChangelog},
        "entry_points": {"console_scripts": ["iclaudit = iclaudit.cli.main:main"]},
    }


if __name__ == "__main__":
    setup(
        name="iclaudit",
        description="Measure and improve the adversarial robustness of in-context learners",
        install_requires=[*AUDIT_REQUIRES, *STUDY_REQUIRES],
        extras_require=EXTRAS,
        **shared_arguments(root="."),
    )
