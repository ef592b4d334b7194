"""Each piece of advice is followed, to see that the model then does fit."""

import re

import pytest

import treadle
from tests.checkpoints.mock_hub import REPO
from treadle import ResourceError
from treadle.engine.loading import reservations

OPTIONS = {"threads": 1, "speculate": None, "context": 512}


@pytest.fixture
def room_for(monkeypatch):
    """Leaves as much memory as a model needs, and a little to spare."""

    def limit(source, spare=4000, **options):
        found = treadle.describe(source, **options)
        size = found.weight_bytes + found.kv_bytes + found.working_bytes + spare
        monkeypatch.setattr(reservations, "available_memory", lambda with_spare=False: size)

    return limit


def advice(source, **options):
    with pytest.raises(ResourceError) as raised:
        treadle.load(source, **OPTIONS | {"mmap": False} | options)
    return ways(str(raised.value))


def ways(message):
    return re.sub(r" \(\d+ MiB\)", "", message.partition("would fit with ")[2]).split(", or with ")


def fits(source, **options):
    with treadle.load(source, **OPTIONS | options) as model:
        return not model.stats().mmap


def test_a_model_too_large_is_refused_before_its_download(gguf_repo, ggufs, room_for, tmp_path):
    room_for(ggufs["Q8_0"])
    assert advice(f"{REPO}:F16") == [f"{REPO}:Q8_0", "quantize=q8_0"]
    assert not list(tmp_path.glob("cache/*/blobs/*"))
    assert fits(f"{REPO}:Q8_0")
    assert fits(f"{REPO}:F16", quantize="q8_0")


def test_a_model_left_in_its_file_says_so(ggufs, room_for, caplog):
    room_for(ggufs["Q4_0"], spare=12000)
    assert fits(ggufs["Q4_0"])
    assert not fits(ggufs["Q8_0"], mmap=True)
    assert caplog.messages == []
    assert not fits(ggufs["Q8_0"])
    [message] = caplog.messages
    assert "weights stay in their file" in message
    assert ways(message) == ["kv_type=q8_0", other := f"{ggufs['Q4_0'].parent}:Q4_0"]
    assert fits(other)
    assert fits(ggufs["Q8_0"], kv_type="q8_0")


def test_another_tag_in_ollamas_store(home, ggufs, room_for):
    for name, kind in {"tiny:big": "F16", "tiny:small": "Q4_0", "other:small": "Q8_0"}.items():
        home.add_to_ollama(name, ggufs[kind])
    room_for(ggufs["Q8_0"])
    assert advice("tiny:big")[0] == "tiny:small"


def test_a_shorter_context_or_a_smaller_pool(tiny, tmp_path, room_for):
    long = treadle.convert(tiny.folder, tmp_path / "long.gguf", "q8_0", context=65536, threads=1)
    room_for(long, context=5000)
    assert advice(long, context=65536) == ["context=4096"]
    assert fits(long, context=4096)
    assert advice(long, kv_cache_mib=100) == ["a pool of the default size"]


def test_two_changes_if_no_one_is_enough(tiny, tmp_path, room_for):
    wide, narrow = (
        treadle.convert(tiny.folder, tmp_path / f"{name}.gguf", kind, context=65536, threads=1)
        for name, kind in (("wide", "f32"), ("narrow", "q8_0"))
    )
    room_for(narrow, context=2048)
    assert advice(wide, context=65536) == ["quantize=q8_0 and context=2048"]
    assert fits(wide, quantize="q8_0", context=2048)


def test_a_pull_only_warns(gguf_repo, ggufs, room_for, caplog):
    room_for(ggufs["Q8_0"])
    assert treadle.pull(f"{REPO}:F16").problem is None
    assert f"{REPO}:Q8_0" in ways(caplog.messages[0])
