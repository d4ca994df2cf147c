# Third-party packages come from the Python environment: see constraints.txt.

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

py_library(
    name = "iclaudit_serving",
    srcs = glob(["serving/iclaudit_serving/**/*.py"]),
    imports = ["serving"],
    visibility = ["//visibility:public"],
)

py_library(
    name = "iclaudit",
    srcs = glob(["pipeline/iclaudit/**/*.py"]),
    data = glob([
        "configs/*.yaml",
        "pipeline/iclaudit/**/*.html",
        "pipeline/iclaudit/**/*.pyi",
        "pipeline/iclaudit/**/*.txt",
        "pipeline/iclaudit/study/zoo/**/*.h5",
        "pipeline/iclaudit/study/zoo/**/*.json",
    ]),
    imports = ["pipeline"],
    visibility = ["//visibility:public"],
    deps = [":iclaudit_serving"],
)

py_binary(
    name = "cli",
    srcs = ["pipeline/iclaudit/__main__.py"],
    legacy_create_init = False,
    main = "pipeline/iclaudit/__main__.py",
    deps = [":iclaudit"],
)

py_test(
    name = "tests",
    size = "large",
    srcs = glob(["tests/**/*.py"]),
    data = glob([
        "benchmarks/**/*.py",
        "docs/**",
        "examples/*",
        "serving/Dockerfile",
        "serving/compose.yaml",
        "tests/stored/**",
        "tests/study/*.yaml",
    ]) + [
        "BUILD",
        "CHANGELOG.md",
        "LICENSE",
        "Makefile",
        "README.md",
        "pyproject.toml",
        "setup.py",
    ],
    env_inherit = ["PATH"],
    # With an __init__.py in each folder, pytest would import the tests under other names.
    legacy_create_init = False,
    main = "tests/run.py",
    deps = [":iclaudit"],
)
