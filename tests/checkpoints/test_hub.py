import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from tests.checkpoints.helpers import assert_same_weights, open_model, write_gguf
from tests.checkpoints.mock_hub import REPO, MockHub
from tests.support.limits import file_size_limit
from tests.support.tiny import tiny_llama
from treadle.checkpoints import locate
from treadle.checkpoints.hub_client import remove_abandoned
from treadle.errors import ModelError, ResourceError

EXTRAS = ["README.md", "onnx/model.onnx", "pytorch_model.bin", "original/consolidated.00.pth"]
EXTRAS += ["consolidated.safetensors", "tokenizer.model", "m-Q8_0.gguf"]
GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1 << 15)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()
        thread.join()


def publish(hub, folder):
    """Serves a folder among files that are not needed. Returns the folder's own."""
    own = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files = dict.fromkeys(EXTRAS, b"not needed") | own
    return own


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
    assert max(np.diff(done)) <= constants.DOWNLOAD_CHUNK_SIZE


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


def test_a_killed_download_keeps_whole_files_and_its_litter_goes(hub, folder, model):
    publish(hub, folder)
    script = f"""if True:
        import sys
        from huggingface_hub import constants
        from treadle.checkpoints import locate
        constants.DOWNLOAD_CHUNK_SIZE = 1 << 15
        def wait(stage, done, total):
            if done > total / 2:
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
        remove_abandoned(next(cache.glob("models--*")))  # it is still alive
        first.send_signal(signal.SIGKILL)
    assert len(list(cache.rglob("*.incomplete"))) == 1
    hub.downloads = []
    assert_same_weights(open_model(REPO).tensors, model.state_dict())
    assert (hub.downloads, list(cache.rglob("*.incomplete"))) == (["model.safetensors"], [])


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
        (REPO, r"3 GGUF models.*m-Q4_K_M\.gguf, m-Q4_K_S\.gguf"),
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
