import shutil

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

import treadle
from tests.checkpoints.mock_hub import REPO, publish
from treadle import InputError, ModelError
from treadle.checkpoints import locate

NAME = f"{REPO}:Q8_0"


def cancel_midway(error):
    def progress(stage, done, total):
        if done > total / 2:
            raise error

    return progress


def test_an_update_fetches_only_what_changed(hub, tiny):
    publish(hub, tiny.folder)
    first = treadle.pull(REPO)
    hub.downloads = []
    assert (treadle.pull(f"hf.co/{REPO}:latest"), hub.downloads) == (first, [])
    hub.commit, hub.files["generation_config.json"] = "f" * 40, b'{"top_k": 7}'
    hub.sent.clear()
    second = treadle.pull(REPO.upper())
    assert (second.name, second.defaults()["options"]) == (REPO, {"top_k": 7})
    assert second.digest != first.digest
    assert locate(REPO).folder.name == hub.commit
    assert hub.sent["model.safetensors"] < len(hub.files["model.safetensors"]) / 50  # its header


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("stop"), BrokenPipeError()])
def test_a_cancelled_pull_resumes(gguf_repo, error):
    with pytest.raises(type(error)) as raised:
        treadle.pull(NAME, cancel_midway(error))
    assert raised.value is error
    [unfinished] = treadle.local_models()
    assert "`treadle pull` resumes" in unfinished.problem
    events, size = [], len(gguf_repo.files["m-Q8_0.gguf"])
    model = treadle.pull(NAME, lambda *event: events.append(event))
    assert (events[0], events[-1]) == (
        ("download", unfinished.size, size),
        ("download", size, size),
    )
    assert unfinished.size > size / 2
    assert (treadle.local_models(), model.name, model.problem) == ([model], NAME, None)


def test_the_old_version_serves_until_the_new_is_whole(gguf_repo, ggufs):
    old = treadle.pull(NAME)
    gguf_repo.commit, gguf_repo.files["m-Q8_0.gguf"] = "f" * 40, ggufs["F16"].read_bytes()
    with pytest.raises(KeyboardInterrupt):
        treadle.pull(NAME, cancel_midway(KeyboardInterrupt))
    assert treadle.local_models() == [old]
    new = treadle.pull(NAME)
    assert (treadle.local_models(), new.size) == ([new], ggufs["F16"].stat().st_size)
    assert locate(NAME).gguf[0].read_bytes() == ggufs["F16"].read_bytes()


def test_a_pull_without_the_hub_does_not_claim_success(gguf_repo):
    treadle.pull(NAME)
    gguf_repo.down = True
    with pytest.raises(ModelError, match=f"cannot ask the hub for {REPO}.*check the connection"):
        treadle.pull(NAME)


def test_a_branch(gguf_repo):
    gguf_repo.branches["next"] = "e" * 40, gguf_repo.files
    model = treadle.pull(f"https://huggingface.co/{REPO}/blob/next/m-F16.gguf")
    assert (model.weight_type, locate(model.source).folder.name) == ("F16", "e" * 40)


def test_a_name_is_never_a_path(gguf_repo, home, ggufs, tiny):
    shutil.copytree(tiny.folder, REPO)
    assert treadle.pull(REPO).name == f"{REPO}:Q4_0"
    home.add_to_ollama("mistral:latest", ggufs["Q4_0"])
    gguf_repo.requests = 0
    for name in (str(tiny.folder), f"./{REPO}", "llama3.2:3b", "llama3.2:latest", "mistral", ""):
        with pytest.raises(InputError, match="not a model on Hugging Face's hub"):
            treadle.pull(name)
    assert gguf_repo.requests == 0


def test_what_cannot_run_is_not_downloaded(hub, tiny):
    publish(hub, tiny.folder)
    hub.files["config.json"] = b'{"model_type": "odd"}'
    with pytest.raises(ModelError, match="'odd' is not supported"):
        treadle.pull(REPO)
    assert "model.safetensors" not in hub.downloads


def test_what_another_program_downloaded_is_kept_and_checked(gguf_repo, command):
    gguf_repo.files["m-Q2_K.gguf"] = b"GGUF"
    for name in ("m-Q8_0.gguf", "m-Q2_K.gguf"):
        hf_hub_download(REPO, name)
    gguf_repo.downloads = []
    assert "cannot run" not in command("pull", NAME).out
    assert "is up to date (0.0 MiB), but cannot run: " in command("pull", f"{REPO}:Q2_K").out
    assert (gguf_repo.downloads, scan_cache_dir("cache").warnings) == ([], [])


def test_a_file_whose_name_would_drive_a_terminal_is_passed_over(gguf_repo):
    gguf_repo.files["\x1b[2J-Q4_K_M.gguf"] = gguf_repo.files["m-Q4_0.gguf"]
    assert treadle.pull(REPO).name == f"{REPO}:Q4_0"


@pytest.mark.usefixtures("gguf_repo")
def test_the_command(command):
    assert command("pull", NAME).out == f"{NAME} is up to date (0.1 MiB)\n"
    assert f"Did you mean {NAME}?" in command("pull", "owner/rep:Q8_0", status=1).err
    assert "NAME" in command("pull", status=2).err
