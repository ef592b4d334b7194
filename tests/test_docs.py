"""The manual's code runs, its names exist, and its links lead somewhere.

A block that cannot run here has `<!-- not run: the reason -->` above it, and is checked unrun.
"""

import ast
import inspect
import json
import re
import subprocess
from dataclasses import fields
from importlib.util import find_spec

import click
import pytest

import treadle
from tests.support.manual import PAGES, ROOT, Block, Reader, blocks, runnable, shell_commands
from treadle.cli.dispatch import commands
from treadle.options.loading import LoadOptions

LOAD_OPTIONS = {field.name for field in fields(LoadOptions) if field.name[0] != "_"} | {"progress"}


def stem(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def supply_what_the_reader_has(folder, code):
    (folder / "book.txt").write_text("The shuttle carries the weft across the warp. " * 4)
    if "Qwen/Qwen3.5-4B" in code:  # a folder of that name wins over the hub
        from PIL import Image

        from tests.support.qwen3_5 import tiny_qwen3_5

        tiny_qwen3_5(folder / "Qwen/Qwen3.5-4B", vision=True)
        Image.radial_gradient("L").save(folder / "photo.jpg")


@pytest.mark.extended
@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=stem)
def test_the_code_on_a_page_runs(page, smol, tmp_path):
    found = runnable(page)
    supply_what_the_reader_has(tmp_path, "".join(block.code for block in found))
    Reader(tmp_path).follow(found)


@pytest.mark.parametrize(
    ("language", "code", "cause"),
    [
        ("sh", "false | cat\ntrue", "false"),
        ("python", "\n\n1 / 0", "line 3"),
        ("sh", "echo localhost:8000", "not started"),
    ],
)
def test_a_block_that_goes_wrong_fails_its_page(language, code, cause, tmp_path):
    with pytest.raises(AssertionError, match=cause):
        Reader(tmp_path).follow([Block(language, code, None)])


@pytest.mark.extended
def test_the_beam_search_example_runs_as_a_script(smol, tmp_path):
    code = f"python '{ROOT}/examples/beam_search.py'"
    lines = Reader(tmp_path).follow([Block("sh", code, None)]).splitlines()
    beams = [line.split(maxsplit=1) for line in lines]
    scores, texts = [float(score) for score, _ in beams], [ast.literal_eval(t) for _, t in beams]
    assert len(set(texts)) == 4
    assert scores == sorted(scores, reverse=True)
    with treadle.load(smol) as model:
        logprobs = model.score(["The best way to learn is"] * 4, texts)
    assert scores == pytest.approx([each.sum() for each in logprobs], abs=0.006)


def test_every_example_has_a_test():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert [path for path in ROOT.glob("examples/*.py") if f'"{path.name}"' not in tests] == []


def check_shell(code):
    subprocess.run(["bash", "-n", "-c", code], check=True)
    for words in shell_commands(code):
        if words[:2] == ["python", "-m"]:
            assert find_spec(words[2]), words
        if words[0] == "torchrun" and "treadle" in words:
            words = words[words.index("treadle") :]
        if words[0] == "treadle" and words[1] not in ("--version", "--help"):
            # A command keeps the help flags of its first context.
            settings = commands.context_settings
            commands.commands[words[1]].make_context(words[1], words[2:], **settings)


def check_python(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "treadle":
            assert node.attr in treadle.__all__
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "treadle.load":
            assert {keyword.arg for keyword in node.keywords} <= LOAD_OPTIONS


def check_json_lines(code):
    for line in code.strip().splitlines():
        json.loads(line)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=stem)
def test_every_block_is_well_formed_and_uses_real_names(page):
    checks = {"sh": check_shell, "python": check_python, "json": check_json_lines}
    for block in blocks(page):
        if block.language not in ("", "mermaid"):  # diagrams
            checks[block.language](block.code)


def test_those_checks_notice_what_does_not_exist():
    with pytest.raises(click.NoSuchOption):
        check_shell("pip install . && treadle run Hi --gpus 2  # both")
    with pytest.raises(AssertionError):
        check_python("treadle.load(source, gpus=2)")


def test_the_python_page_names_every_option():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    names = LOAD_OPTIONS | set(treadle.GenerationOptions.__annotations__)
    names |= inspect.signature(treadle.load).parameters.keys() - {"source", "options"}
    assert [name for name in names if f"`{name}`" not in page] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken, count = [], 0
    for page in PAGES:
        text = page.read_text("utf-8")
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            target, count = page.parent / path if path else page, count + 1
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert count > 100
    assert not broken


def test_the_source_files_that_pages_name_exist():
    folders = ("src", "native", "tests", "benchmarks", "examples", "fuzz")
    paths = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name != "coming-from.md")
    named = set(re.findall(r"`([\w/]+\.(?:py|h|cpp|js))`", text))
    assert len(named) > 15
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
