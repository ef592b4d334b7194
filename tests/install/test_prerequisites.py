"""A build that lacks a compiler or Python's headers says what to install."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not all(map(shutil.which, ["cmake", "c++"])), reason="needs CMake and c++"),
]


def complaint(folder, compiler, *options):
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", folder / "build", *options],
        env=os.environ | {"CXX": str(compiler)},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    return done.stderr.split("CMake Error")[-1]


def test_no_compiler(tmp_path):
    said = complaint(tmp_path, tmp_path / "absent")
    assert "No working C++ compiler" in said
    assert "sudo apt install g++" in said
    assert "xcode-select --install" in said


def test_a_compiler_without_cxx20(tmp_path):
    old = tmp_path / "old-c++"
    old.write_text('#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    old.chmod(0o755)
    said = complaint(tmp_path, old)
    assert str(old) in said
    assert "too old" in said
    assert "GCC 11" in said


def test_no_python_headers(tmp_path):
    said = complaint(tmp_path, "c++", f"-DPython_INCLUDE_DIR={tmp_path}")
    assert "sudo apt install python3-dev" in said
