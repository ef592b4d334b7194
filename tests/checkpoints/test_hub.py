import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from tests.checkpoints.helpers import assert_same_weights, open_model, write_gguf
from tests.checkpoints.mock_hub import COMMIT, REPO, publish
from tests.support.limits import file_size_limit
from tests.support.tiny import tiny_llama
from treadle.checkpoints import locate
from treadle.errors import ModelError, ResourceError

OTHER_COMMIT = "f" * 40
DATA = np.random.default_rng(0).bytes(1 << 18)
GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(("max_shard_size", "lists_sizes"), [(None, True), ("150KB", False)])
def test_downloads_only_the_model_silently(hub, tmp_path, capfd, max_shard_size, lists_sizes):
    model = tiny_llama(tmp_path / "m", max_shard_size=max_shard_size)
    own, events = publish(hub, tmp_path / "m"), []
    hub.lists_sizes = lists_sizes
    capfd.readouterr()
    assert locate(REPO, progress=lambda *event: events.append(event)).name == REPO
    assert capfd.readouterr() == ("", "")
    assert sorted(hub.downloads) == sorted(own)
    assert_same_weights(open_model(REPO).tensors, model.state_dict())

    total = sum(len(data) for name, data in own.items() if ".index." not in name)
    stages, done, totals = zip(*events, strict=True)
    assert (set(stages), set(totals), done[0], done[-1]) == ({"download"}, {total}, 0, total)
    assert list(done) == sorted(done)
    assert max(np.diff(done)) <= 1 << 15


def test_a_cached_model_needs_neither_the_hub_nor_its_client(hub, folder):
    publish(hub, folder)
    files = locate(REPO)
    hub.requests = 0
    code = (
        f"import sys; from treadle.checkpoints import locate; print(locate({REPO!r}).folder);"
        "print('huggingface_hub.file_download' in sys.modules)"
    )
    env = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": hub.url}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert (output.splitlines(), hub.requests) == ([str(files.folder), "False"], 0)


def test_the_cache_stays_valid_for_other_programs(hub, folder):
    publish(hub, folder)
    files = locate(REPO)
    path = hf_hub_download(REPO, "config.json", local_files_only=True)
    assert path == str(files.folder / "config.json")
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_an_interrupted_download_is_finished_later(hub, tmp_path):
    model = tiny_llama(tmp_path / "m", max_shard_size="150KB")
    last_shard = max(name for name in publish(hub, tmp_path / "m") if "-of-" in name)

    def interrupt(stage, done, total):
        if last_shard in hub.downloads:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        locate(REPO, progress=interrupt)
    hub.down = True
    with pytest.raises(ModelError, match=r"not in the cache in full.*check the connection"):
        locate(REPO)
    hub.down, hub.downloads = False, []
    assert_same_weights(open_model(REPO).tensors, model.state_dict())
    assert hub.downloads == [last_shard]


def test_a_killed_download_resumes(hub, folder, model):
    size = len(publish(hub, folder)["model.safetensors"])
    script = f"""if True:
        import sys
        from treadle.checkpoints import locate
        def wait(stage, done, total):
            if done > total * 0.7:
                print(flush=True)
                sys.stdin.read()
        locate({REPO!r}, progress=wait)
    """
    cache, pipe = Path(constants.HF_HUB_CACHE), subprocess.PIPE
    env = os.environ | {"HF_HUB_CACHE": str(cache), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    with subprocess.Popen(
        [sys.executable, "-c", script], env=env, stdin=pipe, stdout=pipe
    ) as first:
        assert first.stdout.readline()
        first.send_signal(signal.SIGKILL)
    (partial,) = cache.rglob("*.incomplete")
    kept = partial.stat().st_size
    assert kept > size / 2
    hub.sent.clear()
    assert_same_weights(open_model(REPO).tensors, model.state_dict())
    assert (hub.sent, list(cache.rglob("*.incomplete"))) == ({"model.safetensors": size - kept}, [])


@pytest.fixture
def interrupted(hub):
    """The path of the first half of m.gguf."""
    hub.files = {"m.gguf": DATA}

    def interrupt(stage, done, total):
        if done >= total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        locate(REPO, progress=interrupt)
    hub.sent.clear()
    return next(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def test_a_download_resumes_even_after_a_new_commit(hub, interrupted):
    hub.commit, done = OTHER_COMMIT, []
    files = locate(REPO, progress=lambda *event: done.append(event[1]))
    assert files.gguf[0].read_bytes() == DATA
    assert hub.sent["m.gguf"] == done[0] == len(DATA) // 2


@pytest.mark.parametrize("left", [bytes(100), DATA, DATA + b"more"], ids=["wrong", "all", "long"])
def test_what_was_left_is_checked_by_its_hash(hub, interrupted, left):
    interrupted.write_bytes(left)
    assert locate(REPO).gguf[0].read_bytes() == DATA
    assert (hub.sent["m.gguf"] == 0) == (left == DATA)


def test_a_changed_file_is_not_joined_to_the_old_ones_start(hub, interrupted):
    hub.commit, hub.files = OTHER_COMMIT, {"m.gguf": DATA[::-1]}
    assert locate(REPO).gguf[0].read_bytes() == DATA[::-1]


def test_a_mirror_that_ignores_ranges(hub, interrupted):
    hub.obeys_ranges = False
    assert locate(REPO).gguf[0].read_bytes() == DATA
    assert hub.sent["m.gguf"] == len(DATA)


def test_a_connection_that_keeps_breaking(hub):
    hub.files, hub.hangs_up_after = {"m.gguf": DATA}, 1 << 16
    assert locate(REPO).gguf[0].read_bytes() == DATA
    assert hub.sent["m.gguf"] == len(DATA)


def test_a_connection_that_brings_nothing_keeps_what_came_before(hub, interrupted):
    hub.hangs_up_after = 0
    with pytest.raises(ModelError, match="check the connection"):
        locate(REPO)
    assert interrupted.read_bytes() == DATA[: len(DATA) // 2]


@pytest.mark.parametrize("name", ["m.gguf", "tokenizer.json"])
def test_a_damaged_download_never_enters_the_cache(hub, name):
    hub.files, hub.damages = {name: DATA}, True
    with pytest.raises(ModelError, match=f"{name} of {REPO} arrived damaged"):
        locate(REPO, weights=name == "m.gguf")
    assert not list(Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))


def test_two_downloads_at_once_fetch_the_file_once(hub):
    hub.files = {"m.gguf": DATA}
    with ThreadPoolExecutor(2) as pool:
        assert [files.gguf[0].read_bytes() for files in pool.map(locate, [REPO] * 2)] == [DATA] * 2
    assert hub.sent["m.gguf"] == len(DATA)


def test_the_clients_killed_downloads_are_removed(hub, interrupted):
    litter = interrupted.with_name("abc.0123abcd.incomplete")
    litter.touch()
    locate(REPO)
    assert not litter.exists()


def test_too_little_room_is_refused_at_once_but_counts_what_is_here(hub, interrupted, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    free = len(DATA) // 2 - 1
    with pytest.raises(ResourceError, match=r"no room .* for 131,072 more bytes"):
        locate(REPO)
    assert not hub.sent
    free += 1
    assert locate(REPO).gguf[0].read_bytes() == DATA


@pytest.mark.parametrize("weights", [True, False])
def test_a_full_disk_keeps_what_was_downloaded_before(hub, tmp_path, weights):
    data = write_gguf(tmp_path / "m.gguf", {}, {"w": np.ones(32, np.float32)}).read_bytes()
    hub.files = {"m-Q4_0.gguf": data, "m-Q8_0.gguf": data + b"other"}
    files = locate(f"{REPO}:Q4_0")
    with file_size_limit(10), pytest.raises(ResourceError, match=r"no room|too large"):
        locate(f"{REPO}:Q8_0", weights=weights)
    hub.down = True
    assert locate(f"{REPO}:Q4_0") == files
    assert not {".incomplete", ".partial"} & {path.suffix for path in tmp_path.rglob("*")}


def test_another_programs_download_opens_with_the_hub_down(hub, folder, model):
    for name in publish(hub, folder):
        hf_hub_download(REPO, name)
    hub.down = True
    assert_same_weights(open_model(REPO).tensors, model.state_dict())
    (locate(REPO).folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="check the connection"):
        locate(REPO)


def test_a_tokenizer_alone(hub, folder):
    own = publish(hub, folder)
    locate(REPO, weights=False)
    assert set(hub.downloads) == own.keys() - {"model.safetensors"}
    assert (locate(REPO).folder / "model.safetensors").is_file()


def test_a_tokenizer_needs_only_the_start_of_a_gguf(hub, tmp_path):
    tensors = {"w": np.ones(3 << 20, np.float32)}
    path = write_gguf(tmp_path / "m.gguf", {"tokenizer.ggml.tokens": ["a", "b"]}, tensors)
    hub.files = {"m.gguf": path.read_bytes()}
    files = locate(REPO, weights=False)
    assert files.metadata["tokenizer.ggml.tokens"] == ["a", "b"]
    assert files.gguf[0].stat().st_size < 1000
    hub.down = True
    assert locate(REPO, weights=False) == files
    hub.down = False
    assert locate(REPO).gguf[0].read_bytes() == path.read_bytes()


def test_a_tag_downloads_only_its_model(hub):
    hub.files = {name: name.encode() for name in GGUFS + PARTS}
    files = locate(f"{REPO}:q8_0")
    assert [path.read_text() for path in (files.mmproj, *files.gguf)] == hub.downloads
    assert hub.downloads == ["mmproj-F16.gguf", *PARTS]
    assert locate(f"{REPO}:Q4_K_M").gguf[0].name == "m-Q4_K_M.gguf"
    hub.down = True
    assert locate(f"{REPO}:q8_0") == files


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{REPO}:Q4_K", "no GGUF model for Q4_K"),
        (f"{REPO}:Q8_0", "lacks Q8_0/m-Q8_0-00002"),
        ("owner/typo", "check the spelling, and if it is private, log in"),
        ("owner/a--b", "nor a valid hub id"),
    ],
)
def test_what_cannot_be_had_is_refused_before_downloading(hub, source, message):
    hub.files = dict.fromkeys(GGUFS + PARTS[:1], b"data")
    with pytest.raises(ModelError, match=message):
        locate(source)
    assert hub.downloads == []


def test_a_gated_model_says_what_to_do(hub, folder):
    publish(hub, folder)
    hub.gated = True
    with pytest.raises(ModelError, match=f"gated: accept its terms at {hub.url}/{REPO}, then log"):
        locate(REPO)


def test_a_cache_that_cannot_be_written(hub, folder, tmp_path):
    publish(hub, folder)
    (tmp_path / "cache").touch()
    with pytest.raises(ModelError, match=r"cannot write .*set HF_HOME"):
        locate(REPO)


def test_an_image_processors_settings_come_with_the_model(hub, folder):
    for name in ("preprocessor_config.json", "processor_config.json"):
        (folder / name).write_text(name)
    own = publish(hub, folder)
    locate(REPO)
    assert sorted(hub.downloads) == sorted(own)


@pytest.mark.parametrize("offline", ["down", "HF_HUB_OFFLINE"])
@pytest.mark.parametrize("later", ["another program", "ours"])
def test_a_gguf_from_an_older_commit_opens_offline(hub, monkeypatch, later, offline):
    hub.files = {name: name.encode() for name in GGUFS}
    hf_hub_download(REPO, "m-Q4_K_M.gguf")
    hub.commit = OTHER_COMMIT
    hf_hub_download(REPO, "m-Q4_K_S.gguf") if later != "ours" else locate(f"{REPO}:Q4_K_S")
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline == "HF_HUB_OFFLINE")
    for tag, commit in (("Q4_K_M", COMMIT), ("Q4_K_S", OTHER_COMMIT)):
        (path,) = locate(f"{REPO}:{tag}").gguf
        assert (path.read_text(), path.parent.name) == (f"m-{tag}.gguf", commit)


def test_a_gguf_without_its_vision_file_opens_offline(hub):
    hub.files = {name: name.encode() for name in GGUFS}
    locate(f"{REPO}:Q4_K_S").mmproj.unlink()
    hf_hub_download(REPO, "m-Q4_K_M.gguf")
    hub.down = True
    assert locate(f"{REPO}:Q4_K_M").gguf[0].read_text() == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("revision", ["v2", "refs/pr/3", OTHER_COMMIT])
def test_a_revision_and_the_main_branch_never_stand_for_each_other(hub, revision):
    hub.files, hub.branches = {"m.gguf": b"main"}, {revision: (OTHER_COMMIT, {"m.gguf": b"other"})}
    url = f"https://huggingface.co/{REPO}/resolve/{revision}/m.gguf?download=true"
    assert locate(url).gguf[0].read_bytes() == b"other"
    hub.down = True
    with pytest.raises(ModelError, match="check the connection"):
        locate(REPO)
    hub.down = False
    assert locate(f"hf.co/{REPO}").gguf[0].read_bytes() == b"main"
    hub.requests = 0
    assert (locate(url).gguf[0].read_bytes(), hub.requests) == (b"other", 0)
    theirs = hf_hub_download(REPO, "m.gguf", revision=revision, local_files_only=True)
    assert Path(theirs).read_bytes() == b"other"
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_another_programs_download_of_a_branch_is_only_that_branchs(hub):
    hub.branches = {"v2": (OTHER_COMMIT, {"m.gguf": b"other"})}
    hf_hub_download(REPO, "m.gguf", revision="v2")
    with pytest.raises(ModelError, match="no branch, tag or commit v3"):
        locate(f"hf.co/{REPO}/tree/v3")
    hub.down = True
    assert locate(f"hf.co/{REPO}/tree/v2").gguf[0].read_bytes() == b"other"
    with pytest.raises(ModelError, match="check the connection"):
        locate(REPO)


@pytest.mark.parametrize("page", ["tree/main/Q8_0", f"blob/main/{PARTS[1]}"])
def test_the_address_of_a_folder_or_a_part_opens_the_whole(hub, page):
    hub.files = {name: name.encode() for name in GGUFS + PARTS}
    assert [p.read_text() for p in locate(f"https://hf.co/{REPO}/{page}").gguf] == PARTS


def test_a_tag_never_picks_a_drafter(hub):
    names = ["m-Q8_0.gguf", "mtp-m-Q4_0.gguf", "MTP/m-Q4_0-MTP.gguf", "dflash-m-Q8_0.gguf"]
    hub.files = {name: name.encode() for name in [*names, "imatrix.gguf"]}
    with pytest.raises(ModelError, match=r"no GGUF model for Q4_0; it has m-Q8_0\.gguf \(not"):
        locate(f"{REPO}:Q4_0")
    assert locate(REPO).gguf == locate(f"{REPO}:Q8_0").gguf
    assert hub.downloads == ["m-Q8_0.gguf"]
