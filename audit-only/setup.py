"""Packages iclaudit as `iclaudit-audit`, without TensorFlow and what else only studies need.

An extra can only add dependencies, and `pip install .` must install everything. So, as with
tensorflow and tensorflow-cpu, a second distribution holds the same code.
"""

import runpy
from pathlib import Path

from setuptools import setup

FULL = runpy.run_path(str(Path(__file__).resolve().parents[1] / "setup.py"))
AUDIT_EXTRAS = ("cluster", "language", "tabular", "torch")

setup(
    name="iclaudit-audit",
    description="Audit tables, prompts and example stores for data poisoning, without TensorFlow",
    install_requires=FULL["AUDIT_REQUIRES"],
    extras_require={name: FULL["EXTRAS"][name] for name in AUDIT_EXTRAS},
    **FULL["shared_arguments"](root=".."),
)
