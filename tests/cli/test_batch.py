import json
import resource
import shutil

import pytest

import treadle
from tests.support.commands import json_lines, killed_at_byte, treadle_command, user
from tests.support.tiny import tiny_llama
from treadle.cli.batch.inputs import read_input, read_requests
from treadle.cli.flags import PromptFlags

OPTIONS = {"seed": 1, "max_new_tokens": 12, "ignore_eos": True}
FLAGS = ["--seed", 1, "--max-new-tokens", 12, "--ignore-eos"]
LINES = [
    json.dumps({"id": "a", "prompt": "héllo\u2028", "max_new_tokens": 40}, ensure_ascii=False),
    '{"prompt": "cut',
    "",
    json.dumps({"messages": [user("hi")], "options": {"temperature": 0}}),
    json.dumps({"id": 7, "prompt": "x", "top_pp": 1}),
    "[1]",
    json.dumps({"prompt": "x", "messages": []}),
    json.dumps({"prompt": [5, 6], "n": 2}),
]


def read_entries(path, form):
    return read_requests(read_input(path, None, None), form, None)


@pytest.fixture
def job(tiny, tmp_path, batch):
    """Runs the command on tmp_path/in.jsonl, and gives the bytes of its output. Rows fail."""
    (tmp_path / "in.jsonl").write_text("\n".join(LINES), encoding="utf-8")

    def run(*extra, output="out.jsonl", status=1, **options):
        arguments = ["-m", tiny.folder, tmp_path / "in.jsonl", "--output", tmp_path / output]
        if options:  # for a process of its own
            done = treadle_command("batch", *arguments, *FLAGS, *extra, status=status, **options)
        else:
            batch(*arguments, *FLAGS, *extra, status=status)
        run.stderr = done.stderr if options else batch.err
        return (tmp_path / output).read_bytes()

    return run


def test_results_are_in_order_and_a_bad_line_gets_an_error_row(tiny, job):
    rows, model = json_lines(job().decode()), treadle.load(tiny.folder)
    assert [row["index"] for row in rows] == list(range(7))
    assert [row.get("id") for row in rows] == ["a", None, None, 7, None, None, None]
    assert (
        rows[0]["text"]
        == model.chat([user("héllo\u2028")], **OPTIONS | {"max_new_tokens": 40}).text
    )
    assert rows[2]["text"] == model.chat([user("hi")], temperature=0, **OPTIONS).text
    samples = model.generate([5, 6], n=2, **OPTIONS).samples
    assert [each["text"] for each in rows[6]["samples"]] == [each.text for each in samples]
    errors = {row["line"]: row["error"] for row in rows if row["finish_reason"] == "error"}
    causes = {2: "not valid JSON", 5: "top_pp", 6: "JSON object", 7: "either"}
    assert errors.keys() == causes.keys()
    assert all(cause in errors[line] for line, cause in causes.items())
    assert "7/7" in job.stderr
    assert "3 answered, 4 failed" in job.stderr


def test_it_resumes_from_wherever_the_output_was_cut(job, tmp_path):
    whole = job()
    first = whole.index(b"\n")
    for size in (first - 3, len(whole)):
        (tmp_path / "out.jsonl").write_bytes(whole[:size])
        assert job() == whole
    marked = whole[: first + 1].replace(b'"length"', b'"kept"')
    (tmp_path / "out.jsonl").write_bytes(marked)
    assert job("--threads", 1) == marked + whole[first + 1 :]


def test_a_killed_job_resumes_to_the_same_file(tiny, tmp_path, batch):
    count = 2100  # more than the engine is handed at a time
    (tmp_path / "in.txt").write_text("".join(f"{i}\n" for i in range(count)))
    arguments = ["in.txt", "--raw", *FLAGS, "--max-new-tokens", 1, "--output"]
    output = tmp_path / "out.jsonl"
    killed_at_byte(5000, "batch", "-m", tiny.folder, *arguments, output, "--max-active", 1)
    written = output.read_bytes().count(b"\n")
    batch(*arguments, output)
    assert 0 < len(batch.prompts) <= count - written < count
    batch(*arguments, "whole.jsonl")
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    expected = treadle.load(tiny.folder).generate("2099", **OPTIONS | {"max_new_tokens": 1})
    assert json_lines(output.read_text())[-1]["generated_token_ids"] == expected.token_ids


def test_a_job_that_runs_out_of_room_says_so_and_resumes(job, tmp_path):
    whole = job(output="whole.jsonl")
    room = whole.index(b"\n") + 600

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    assert job("--max-active", 1, preexec_fn=limit) == whole[:room]
    assert f"treadle: cannot write {tmp_path / 'out.jsonl'}: File too large" in job.stderr
    assert job() == whole
    assert "already has" in job.stderr


def test_only_new_and_corrected_lines_are_computed(job, tmp_path):
    (tmp_path / "out.jsonl").write_bytes(job().replace(b'"length"', b'"kept"'))
    lines = ['{"prompt": "new"}', LINES[0], '{"prompt": "whole"}', *LINES[2:], LINES[0]]
    (tmp_path / "in.jsonl").write_text("\n".join(lines), encoding="utf-8")
    edited = job()
    kept = [row["index"] for row in json_lines(edited.decode()) if row["finish_reason"] == "kept"]
    assert kept == [1, 3, 7]
    assert edited.replace(b'"kept"', b'"length"') == job(output="fresh.jsonl")


def test_no_other_file_is_ever_changed(job, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"my notes")
    assert job(output="notes.txt") == b"my notes"
    assert "not a result" in job.stderr
    assert job(output="in.jsonl") == "\n".join(LINES).encode()


def test_a_job_is_known_by_its_model_and_options_and_not_by_their_spelling(tiny, job, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    whole = job("-m", folder)
    assert job("-m", f"{tmp_path}/./model/") == whole
    assert "already has 3" in job.stderr
    rope = ["--rope-scaling", '{"rope_type": "linear", "factor": 2}']
    for flags in (["--temperature", 2], ["--kv-type", "f32"], rope):
        assert job("-m", folder, *flags) == whole
        assert "not from this job" in job.stderr
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert job("-m", folder) == whole
    assert "not from this job" in job.stderr
    (folder / "chat_template.jinja").unlink()

    whole = job("-m", folder, output="second.jsonl")
    other = tiny_llama(tmp_path / "other")
    other.model.norm.weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other" / "model.safetensors", folder)
    assert job("-m", folder, output="second.jsonl") == whole
    assert "not from this job" in job.stderr


@pytest.mark.parametrize("flags", [["-m", "/no/such/model"], ["--top-p", 3]])
def test_a_job_that_cannot_start_leaves_no_file(tiny, tmp_path, flags):
    (tmp_path / "in.txt").write_text("hi")
    arguments = ["batch", "in.txt", "-o", "out.jsonl", "-m", tiny.folder, *flags]
    treadle_command(*arguments, status=1, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x00\xd8")])
@pytest.mark.parametrize("form", ["{}", '{{"prompt": "{}"}}'])
def test_undecodable_bytes_spoil_only_their_line(tmp_path, encoding, bad, form):
    text = "\n".join(form.format(word) for word in ("één", "caf?", "three"))
    (tmp_path / "in.txt").write_bytes(text.encode(encoding).replace("?".encode(encoding), bad))
    entries = read_entries(tmp_path / "in.txt", PromptFlags(raw=True))
    assert [entry.prompts for entry in entries] == [["één"], [], ["three"]]
    assert "UTF-8" in entries[1].error


@pytest.mark.parametrize(
    ("lines", "prompts"),
    [
        (['{"prompt": "cut'], [None]),
        (['{"pro', '{"prompt": "b"}'], [None, "b"]),
        (["a", '{"prompt": "b"}', "c"], ["a", '{"prompt": "b"}', "c"]),
    ],
)
def test_json_lines_are_recognised_despite_a_broken_first_line(tmp_path, lines, prompts):
    (tmp_path / "in.txt").write_text("\n".join(lines))
    entries = read_entries(tmp_path / "in.txt", PromptFlags(raw=True))
    assert [entry.prompts for entry in entries] == [[each] if each else [] for each in prompts]


@pytest.mark.parametrize("value", ["NaN", "1e999", '{"a": [-Infinity]}'])
def test_an_id_that_json_cannot_hold_is_an_error(tmp_path, value):
    (tmp_path / "in.jsonl").write_text(f'{{"id": {value}, "prompt": "a"}}')
    [entry] = read_entries(tmp_path / "in.jsonl", PromptFlags())
    assert (entry.id, entry.prompts) == (None, [])
    assert '"id"' in entry.error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\n \r\n"])
@pytest.mark.parametrize("lines", [["één", "{two"], ['{"prompt": "één"}', '{"prompt": "{two"}']])
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, newline, lines):
    (tmp_path / "in.txt").write_bytes((newline.join(lines) + newline).encode(encoding))
    entries = read_entries(tmp_path / "in.txt", PromptFlags())
    assert [entry.prompts for entry in entries] == [[[user("één")]], [[user("{two")]]]
