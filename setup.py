"""Packaging. pipeline/ and serving/ are source roots, and configs/ installs as iclaudit.configs."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup

PACKAGE = runpy.run_path(str(Path(__file__).parent / "pipeline/iclaudit/support/package.py"))
# Before 2.10, a checkpoint could run code despite `weights_only` (CVE-2026-24747).
TORCH = ["torch>=2.10", "transformers>=5"]
LANGUAGE = ["openai>=2", *TORCH]

setup(
    name="iclaudit",
    version=PACKAGE["VERSION"],
    description="Measure and improve the adversarial robustness of in-context learners",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.14",
    packages=[*find_packages("pipeline"), "iclaudit.configs", "iclaudit_serving"],
    package_dir={
        "iclaudit": "pipeline/iclaudit",
        "iclaudit.configs": "configs",
        "iclaudit_serving": "serving/iclaudit_serving",
    },
    package_data={
        "": ["py.typed", "*.pyi", "*.yaml", "*.html", "*.txt"],
        "iclaudit.study.zoo": ["*.json", "*/*.json", "*/*.h5"],
    },
    entry_points={"console_scripts": ["iclaudit = iclaudit.cli.main:main"]},
    install_requires=[
        "absl-py>=2.1",
        "cheroot>=10",
        "filelock>=3.14",
        "grpcio>=1.62",
        "grpcio-health-checking>=1.62",
        "Jinja2>=3.1",
        "joblib>=1.3",
        "keras>=3.15,<4",
        "lazy-loader>=0.4",
        "matplotlib>=3.8",
        "numpy>=2,<2.6",  # TensorFlow 2.22 fails to import with 2.6.
        "openpyxl>=3.1.5",
        "pandas>=3.0.1",
        "prometheus-client>=0.22",
        "psutil>=5.9",
        "pyarrow>=16",
        "pydantic>=2.10,<3",
        "PyYAML>=6.0.1",
        "rich>=13",
        "scikit-learn>=1.6",
        "scipy>=1.13",
        "setuptools>=70",  # TensorFlow Probability imports distutils, which Python 3.12 dropped.
        "tensorboard>=2.22",
        "tensorflow>=2.22,<3",
        "tensorflow-probability[tf]>=0.25",
        "tensorflow-serving-api>=2.20",
        "typing-extensions>=4.12",
        "Werkzeug>=3",
    ],
    extras_require={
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
    },
)
