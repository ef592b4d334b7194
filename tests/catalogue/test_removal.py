import io
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

import treadle
from tests.checkpoints.mock_hub import COMMIT, REPO, publish
from treadle.checkpoints import locate
from treadle.conversion import cached_conversion

CACHED = Path("cache/models--owner--repo")


def names():
    return sorted(model.name for model in treadle.local_models())


def quantised(source):
    return cached_conversion(locate(source), "q4_0", threads=1).gguf[0]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_model_goes_with_its_copies_at_every_commit(hub, tiny):
    publish(hub, tiny.folder)
    old, unrelated = quantised(REPO), quantised(tiny.folder)
    hub.commit = "f" * 40
    treadle.pull(REPO)
    copies, asked = [old, quantised(REPO)], []
    size = sum(path.stat().st_size for path in [*copies, *CACHED.glob("blobs/*")])
    assert treadle.remove_model(REPO, lambda *question: asked.append(question)) is None
    assert (names(), old.exists()) == ([REPO], True)
    assert asked == [(f"{REPO} and its quantised copies", treadle.remove_model(REPO))]
    assert size <= asked[0][1] < size + 2000  # and the listings
    assert [path.exists() for path in (CACHED, *copies, unrelated)] == [False, False, False, True]


def test_a_tag_takes_only_its_own_files(gguf_repo, ggufs):
    gguf_repo.files["m-BF16.gguf"] = gguf_repo.files["m-F16.gguf"]  # so they share a blob
    for tag in ("F16", "BF16", "Q8_0"):
        treadle.pull(f"{REPO}:{tag}")
    assert treadle.remove_model(f"{REPO}:q8_0") == ggufs["Q8_0"].stat().st_size
    assert treadle.remove_model(f"{REPO}:BF16") == 0
    assert (names(), len([*CACHED.glob("blobs/*")])) == ([f"{REPO}:F16"], 1)
    assert scan_cache_dir("cache").warnings == []
    copy = quantised(f"{REPO}:F16")
    treadle.remove_model(f"{REPO}:F16")
    assert not CACHED.exists()
    assert not copy.exists()


def test_links_out_of_the_cache_are_not_followed(gguf_repo, ggufs, tmp_path):
    for tag in ("F16", "Q8_0", "Q4_0"):
        link, outside = locate(f"{REPO}:{tag}").gguf[0], tmp_path / f"{tag}.gguf"
        link.resolve().rename(outside)
        link.unlink()
        link.symlink_to(outside)
    assert treadle.remove_model(f"{REPO}:F16") == 0
    assert treadle.remove_model(REPO) < 1000  # the listing
    assert (names(), len([*tmp_path.glob("*.gguf")])) == ([], 3)


@pytest.mark.usefixtures("gguf_repo")
@pytest.mark.parametrize("folder", ["", "blobs", "snapshots", f"snapshots/{COMMIT}"])
def test_a_folder_that_is_a_link_is_not_emptied(folder, tmp_path):
    for tag in ("F16", "Q8_0"):
        treadle.pull(f"{REPO}:{tag}")
    mine = shutil.copytree(CACHED / folder, tmp_path / "mine")
    shutil.rmtree(CACHED / folder)
    (CACHED / folder).symlink_to(mine)
    before = sorted(mine.rglob("*"))
    for name in (f"{REPO}:F16", REPO):
        with pytest.raises(treadle.InputError, match="is a link"):
            treadle.remove_model(name)
    assert sorted(mine.rglob("*")) == before


def test_an_mmproj_goes_with_the_last_model_and_other_files_stay(gguf_repo):
    gguf_repo.files |= {"mmproj-F16.gguf": b"tower", "README.md": b"words"}
    [snapshot] = {Path(hf_hub_download(REPO, name)).parent for name in gguf_repo.files}
    for tag in ("F16", "Q8_0", "Q4_0"):
        assert (snapshot / "mmproj-F16.gguf").exists()
        treadle.remove_model(f"{REPO}:{tag}")
    assert [path.read_bytes() for path in CACHED.glob("blobs/*")] == [b"words"]
    assert scan_cache_dir("cache").warnings == []


@pytest.mark.usefixtures("gguf_repo")
def test_repositories_that_differ_only_in_case_are_not_confused():
    treadle.pull(f"{REPO}:F16")
    if (twin := Path("cache/models--Owner--Repo")).exists():
        pytest.skip("this file system ignores case")
    shutil.copytree(CACHED, twin, symlinks=True)
    treadle.pull(f"{REPO}:Q8_0")
    for name in (REPO.upper(), f"{REPO.upper()}:F16", "Owner/Repo:Q8_0"):
        with pytest.raises(treadle.InputError, match=REPO):
            treadle.remove_model(name)
    treadle.remove_model(f"hf.co/{REPO}")
    assert names() == ["Owner/Repo:F16"]


def test_other_programs_models_are_refused(command, home, ggufs):
    home.add_to_ollama("tiny:latest", ggufs["Q4_0"])
    path = home.add_to_lmstudio("a/small/m.gguf", ggufs["Q4_0"])
    before = home.state()
    assert "use `ollama rm tiny:latest`" in command("rm", "tiny", "--yes", status=1).err
    assert f"in LM Studio, or remove {path}" in command("rm", "small", "--yes", status=1).err
    assert "has no model named" in command("rm", str(path), "--yes", status=1).err
    assert home.state() == before


@pytest.mark.usefixtures("gguf_repo")
def test_the_command_asks_first(command, monkeypatch):
    command("pull", f"{REPO}:F16", f"{REPO}:Q8_0", f"{REPO}:Q4_0")
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert "add --yes" in command("rm", REPO, status=1).err
    monkeypatch.setattr(sys, "stdin", Terminal("\ny\n"))
    printed = command("rm", REPO)
    assert f"Delete all 3 models of {REPO} (0.4 MiB)?" in printed.err
    assert (printed.out.strip(), len(names())) == (f"kept {REPO}", 3)
    assert f"deleted {REPO}:F16 (0.2 MiB)" in command("rm", f"{REPO}:F16").out
    command("rm", "-y", REPO)
    assert names() == []
