import pytest

from tests.support.commands import json_lines
from tests.support.limits import file_size_limit
from treadle import InputError, ResourceError
from treadle.cli.batch.formats import BatchFormat, CsvFormat, OpenAiFormat
from treadle.cli.batch.inputs import BatchRequest
from treadle.cli.batch.outputs import check_output, open_output
from treadle.cli.batch.row_digests import RowMatch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def opened(path, digests, make_form=BatchFormat):
    def claim(digest, fields):
        return RowMatch(digests.index(digest), digest) if digest in digests else None

    return open_output(
        path, make_form([BatchRequest(1, cells={"x": 'é\n"'})] * len(digests)), claim
    )


def work(path, digests, only=None, make_form=BatchFormat):
    """Answers the missing rows, or `only` some and then stops. Returns what was missing."""
    with opened(path, digests, make_form) as results:
        missing = results.missing()
        for index in missing if only is None else only:
            results.add(index, digests[index], {"text": digests[index].upper()})
    return missing


def texts(path):
    return "".join(row["text"] for row in json_lines(path.read_text()))


def contents(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def test_rows_that_wait_behind_a_long_one_survive_interruptions(path):
    work(path, "abcde", only=[4, 0, 2])
    assert texts(path) == "A"
    assert work(path, "abcde", only=[3]) == [1, 3]
    assert work(path, "abcde") == [1]
    assert texts(path) == "ABCDE"
    assert list(contents(path)) == [path.name]


def test_a_row_is_on_disk_as_soon_as_it_is_added(path):
    with opened(path, "ab") as results:
        results.add(1, "b", {"text": "B"})
        assert texts(path.with_suffix(".jsonl.pending")) == "B"


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.pending"])
def test_either_file_may_be_cut_anywhere(path, name):
    work(path, "abcdef", only=[0, 1, 3, 4])
    before = contents(path)
    for size in range(len(before[name]) + 1):
        for each, data in (before | {name: before[name][:size]}).items():
            path.with_name(each).write_bytes(data)
        lost = 2 - before[name][:size].count(b"}")
        assert len(work(path, "abcdef", only=[5])) == 2 + lost
        assert len(work(path, "abcdef")) == 1 + lost
        assert texts(path) == "ABCDEF"


@pytest.mark.parametrize("make_form", [OpenAiFormat, lambda entries: CsvFormat(entries, {}, ",")])
def test_the_other_forms_may_be_cut_anywhere(path, make_form):
    ends = []
    for index in range(3):
        work(path, "abc", [index], make_form)
        ends.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        missing = work(path, "abc", None, make_form)
        assert sum(end > size + 2 for end in ends) <= len(missing) <= sum(e > size for e in ends)
        assert path.read_bytes() == whole


@pytest.mark.usefixtures("capsys")  # or messages would go to a file, which has the limit too
def test_no_answer_is_lost_wherever_the_room_ends(path):
    work(path, "abcdefg", only=[0, 1, 2, 3, 5])
    before, refused = contents(path), set()
    for size in range(0, 7 * len(before[f"{path.name}.pending"]) - 1, 5):
        for each in path.parent.iterdir():
            each.unlink()
        for name, data in before.items():
            path.with_name(name).write_bytes(data)
        with pytest.raises(ResourceError, match="cannot write") as failure, file_size_limit(size):
            work(path, "axdcefg")  # an edit, so that rows move between all three files
        refused.add(str(failure.value).partition(": ")[0].rpartition(".")[2])
        assert set(work(path, "axdcefg")) <= {1, 4, 6}
        assert (texts(path), texts(path.with_suffix(".jsonl.superseded"))) == ("AXDCEFG", "B")
    assert refused == {"jsonl", "pending", "superseded"}


def test_edits_reuse_rows_and_keep_the_answers_that_they_displace(path):
    work(path, "abcd")
    assert work(path, "axdc", only=[]) == [1]
    assert work(path, "axdc") == [1]
    assert [row["index"] for row in json_lines(path.read_text())] == [0, 1, 2, 3]
    assert texts(path) == "AXDC"
    assert work(path, "ax") == []
    assert (texts(path), texts(path.with_suffix(".jsonl.superseded"))) == ("AX", "BDC")


@pytest.mark.parametrize("done", [[0, 1], [1]])
def test_another_jobs_results_are_refused(path, done):
    work(path, "ab", only=done)
    before = contents(path)
    with pytest.raises(InputError, match="not from this job"):
        work(path, "xy")
    assert contents(path) == before


@pytest.mark.parametrize("suffix", ["", ".pending", ".superseded"])
@pytest.mark.parametrize("data", [b"notes", b"\n", b'{"index": 0, "text": "mine"}'])
def test_a_file_of_another_kind_is_refused(path, suffix, data):
    path.with_name(path.name + suffix).write_bytes(data)
    with pytest.raises(InputError, match="not a result"):
        check_output(path, BatchFormat())
    assert contents(path) == {path.name + suffix: data}


def test_two_jobs_cannot_share_an_output(path):
    with opened(path, "a"), pytest.raises(InputError, match="another job"):
        work(path, "a")
