"""The source keeps the shape that docs/architecture.md describes."""

import ast
import re
import sys
import threading
from collections import Counter
from functools import cache
from pathlib import Path

import treadle
from tests.support.engines import wait_until_idle
from tests.support.manual import ROOT

SOURCE = Path(treadle.__file__).parent


@cache
def nodes():
    """Every node of the source's syntax, with its file."""
    trees = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}
    return [(path.relative_to(SOURCE), n) for path, tree in trees.items() for n in ast.walk(tree)]


def calls_by_file(model, tokens):
    """The calls that any thread makes in each of Treadle's files, for one reply."""
    names = []

    def record(frame, event, argument):
        if event == "call":
            names.append(frame.f_code.co_filename)

    threading.setprofile(record)
    sys.setprofile(record)
    try:
        model.generate("Hi", max_new_tokens=tokens, ignore_eos=True, seed=0)
        wait_until_idle(model)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    paths = [path for path in map(Path, names) if path.is_relative_to(SOURCE)]
    return Counter(path.relative_to(SOURCE).as_posix() for path in paths)


def test_a_token_passes_through_the_ten_files_that_the_manual_walks(tiny):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    walk = re.findall(r"^\d+\. \[[\w/.]+\]\(\.\./(?:src/treadle/)?([\w/.]+)\)", page, re.MULTILINE)
    with treadle.load(tiny.folder, threads=1, prefix_cache=False, speculate=None) as model:
        _, short, long = (calls_by_file(model, tokens) for tokens in (3, 3, 9))  # within one page
    for_each_token = set(long - short)
    for_the_request = {name for name in short if name.startswith("engine/")}
    assert for_each_token | for_the_request | {"native/runtime/program.cpp"} == set(walk)
    assert len(walk) <= 10


def test_no_two_classes_have_one_name():
    names = Counter(
        node.name
        for path, node in nodes()
        if isinstance(node, ast.ClassDef)
        and (path.parent.name, node.name) != ("families", "Config")  # known as `llama.Config`
    )
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []


def test_the_product_neither_mocks_nor_imports_the_private_parts_of_a_library():
    imported = set()
    for _, node in nodes():
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    others = [name for name in imported if not name.startswith("treadle")]
    assert "ray.serve" in others
    assert [name for name in others if re.search(r"^unittest|\._", name)] == []


def test_the_engine_probes_no_back_end():
    probes = [
        f"{path}:{node.lineno}"
        for path, node in nodes()
        if path.parts[0] in ("engine", "backends", "scheduling")
        and isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("getattr", "hasattr", "setattr")
        and re.search("backend|storage|caches|self", ast.unparse(node.args[0]))
    ]
    assert probes == []
