"""Finding the file with a model's prediction layer, on disk and on the hub."""

import pytest

from tests.checkpoints.mock_hub import REPO
from treadle.checkpoints import locate
from treadle.checkpoints.layout import choose_mtp

MODEL = "Big-4B-UD-Q4_K_XL.gguf"


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["mtp-Big-4B-Q8_0.gguf", "mtp-Big-4B-BF16.gguf"], 0),
        (["mtp-Big-4B-Q8_0.gguf", "mtp-Big-4B-IQ4_XS.gguf", "mtp-Big-4B-Q2_K.gguf"], 1),
        (["mtp-Q4_0.gguf", "MTP/mtp-Big-4B-F16.gguf"], 1),
        (["mtp-Big-9B-Q4_0.gguf", "mtp-model.gguf"], 1),
        (["mtp-Big-Q8_0-00002-of-00002.gguf", "mtp-Big-Q8_0-00001-of-00002.gguf"], 1),
        (["mtp-Big-9B-Q4_0.gguf", "Big-4B-MTP-Q4_0.gguf", "mtp-Big-4B.txt"], None),
    ],
)
def test_the_file_is_chosen_by_name(names, chosen):
    assert choose_mtp([MODEL, *names], MODEL) == (None if chosen is None else names[chosen])


@pytest.fixture
def repo(hub):
    hub.files = {name: name.encode() for name in ("m-Q8_0.gguf", "mtp-m-Q8_0.gguf")}
    return hub


@pytest.mark.parametrize("is_wanted", [True, False])
def test_it_is_downloaded_after_the_model_if_that_can_use_it(repo, is_wanted):
    for _ in range(2):  # the second time from the cache
        files = locate(f"{REPO}:Q8_0", wants_mtp=lambda _: is_wanted)
        assert files.gguf[0].read_text() == "m-Q8_0.gguf"
        assert (files.mtp and files.mtp.read_text()) == ("mtp-m-Q8_0.gguf" if is_wanted else None)
        assert repo.downloads == list(repo.files)[: 1 + is_wanted]


def test_a_failed_download_leaves_a_model_that_opens_without_the_hub(repo, caplog):
    def withdraw(_):
        repo.gated = True
        return True

    for _ in range(2):
        assert locate(REPO, wants_mtp=withdraw).mtp is None
    assert caplog.text.count("going on without mtp-m-Q8_0.gguf") == 1
