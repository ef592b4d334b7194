import json
import os
import signal
import subprocess

import pytest

import treadle
from tests.support.commands import command_line, json_lines, treadle_command, user
from treadle.cli.dispatch import dispatch


@pytest.fixture(scope="module")
def model(tiny):
    return treadle.load(tiny.folder)


def test_the_default_model_answers(smol):
    done = treadle_command("run", "What is the capital of France?", "--temperature", 0)
    assert done.stdout == "The capital of France is Paris.\n"
    assert "context 8192" in done.stderr


def test_json_lines_describe_each_reply(tiny, model):
    flags = "--json --stats --runs 2 --seed 4 --top-k 20 --ignore-eos --system Hush --logprobs 1"
    done = treadle_command("run", "-m", tiny.folder, "one", "twö", *flags.split())
    load, *replies, stats = json_lines(done.stdout)
    assert (load["event"], load["context"]) == ("load", 512)
    origins = [(r["event"], r["run"], r["request"], r["prompt"]) for r in replies]
    assert origins == [
        ("generation", run, *each) for run in (0, 1) for each in enumerate(["one", "twö"])
    ]
    for reply in replies:
        messages = [{"role": "system", "content": "Hush"}, user(reply["prompt"])]
        out = model.chat(
            messages, seed=4, top_k=20, ignore_eos=True, max_new_tokens=128, logprobs=1
        )
        assert (reply["text"], reply["generated_token_ids"]) == (out.text, out.token_ids)
        assert (reply["finish_reason"], reply["stopped_on_eos"]) == ("length", False)
        assert reply["logprobs"][0]["logprob"] == out.logprobs[0].logprob
        assert reply["timings"]["total"] > reply["timings"]["time_to_first_token"] > 0
    assert (stats["event"], stats["largest_decode_batch"]) == ("stats", 2)


def test_raw_prompts_and_stats(tiny, model):
    flags = "--raw --stats --temperature 0 --max-new-tokens 9 --max-active 2 --page-size 4"
    environment = os.environ | {"TREADLE_MODEL": str(tiny.folder), "TREADLE_KV_CACHE_MIB": "1"}
    done = treadle_command("run", *"abc", *flags.split(), env=environment)
    texts = [f"> {p}\n{model.generate(p, temperature=0, max_new_tokens=9).text}" for p in "abc"]
    assert done.stdout == "\n\n".join(texts) + "\n"
    report = {
        k: v.split()[0] for k, v in (line.split(":") for line in done.stderr.splitlines()[1:])
    }
    assert float(report.pop("time to first token")) > 0
    assert float(report.pop("tokens per second").replace(",", "")) > 0
    assert report == {
        "pool size": "1024",
        "peak active requests": "2",
        "largest decode batch": "2",
        "peak pages": "6",
        "admission waits": "1",
        "preemptions": "0",
        "cached prompt tokens": "2",  # the BOS, twice
        "accepted drafts": "0",
        "free pages at the end": "1024",
    }


@pytest.mark.parametrize(
    ("flags", "is_told"),
    [("", True), ("again", True), ("--max-new-tokens 128", False), ("--context 64", False)],
)
def test_it_says_when_its_own_limit_cut_a_reply(tiny, flags, is_told, capsys):
    assert dispatch(["run", "-m", str(tiny.folder), "--ignore-eos", "Hi", *flags.split()]) == 0
    assert capsys.readouterr().err.count("cut at 128 tokens: --max-new-tokens") == is_told


@pytest.mark.parametrize(
    "name",
    [
        *["llama3.2", "llama3.2:1b", "qwen2.5-coder:7b", "mistral", "Gemma3", "phi4", "gpt2"],
        *["deepseek-r1", "gpt-oss", "yi:6b", "aya:latest", "owner/repo-1.5B:Q4_K_M", "a.gguf"],
        *["hf.co/owner/repo", "https://huggingface.co/owner/repo", "/models/x/", "~/x", "mine/"],
        "my model",
    ],
)
@pytest.mark.parametrize("rest", [["Why?"], []])
def test_a_model_in_the_place_of_a_prompt_is_refused(name, rest, tmp_path, monkeypatch, capsys):
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model/config.json").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_MODEL", "./absent")
    assert dispatch(["run", name, *rest]) == 2
    assert "A model goes after -m" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["Name a colour.", "Name a fabric."],
        ["Hello", "Why?"],
        ["What is 1/2 of a.gguf"],
        ["1/2", "H2O", "and/or"],
        ["Q:Why", "x" * 5000],
        ["llama3.2", "-m", "./absent"],
        *([word] for word in ["base64", "COVID-19", "TCP/IP", "and/or", "llamas", "John3:16"]),
        ["sha256", "utf-8", "Llama."],
        ["TCP/IP", "What is UDP?"],
    ],
)
def test_other_prompts_reach_the_model(arguments, monkeypatch, capsys):
    monkeypatch.setenv("TREADLE_MODEL", "./absent")
    assert dispatch(["run", *arguments]) == 1
    assert "no file or folder ./absent" in capsys.readouterr().err


def test_a_model_after_the_prompt_and_a_file_before_it_are_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "notes.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_MODEL", "./absent")
    assert dispatch(["run", "Why?", "llama3.2"]) == dispatch(["run", "notes.txt", "Why?"]) == 2
    assert "`< notes.txt`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["exaone3.5", "owner/model"])
def test_an_unknown_name_before_a_question_is_a_model(name, monkeypatch):
    monkeypatch.setenv("TREADLE_MODEL", "./absent")
    assert dispatch(["run", name, "Why?"]) == 2


def test_a_dash_stands_for_standard_input(tiny):
    piped = "\ufefftwö\nlines\n".encode()
    done = treadle_command("run", "-m", tiny.folder, "--json", "one", "-", input=piped)
    assert [reply["prompt"] for reply in json_lines(done.stdout)[1:]] == ["one", "twö\nlines"]
    done = treadle_command("run", "-m", tiny.folder, "-", input=b"\xff", status=1)
    assert "standard input is not valid UTF-8" in done.stderr


def test_static_batching(tiny):
    flags = "--raw --static --max-active 2 --json --stats --no-prefix-cache --logit-bias"
    arguments = ["run", "-m", tiny.folder, *"abc", *flags.split(), '{"2": 5}', "--seed", 1]
    arguments += ["--speculate", "none"]  # so that a token is a step
    _, *replies, stats = json_lines(treadle_command(*arguments).stdout)
    a, b, c = (len(reply["generated_token_ids"]) for reply in replies)
    assert stats["steps"] == max(a, b) + c > min(a, b) + c


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["hi", "-m", "/no/such/model"], 1, "/no/such/model"),
        (["hi", "--top-p", "3"], 1, "top_p"),
        (["hi", "--logit-bias", "{"], 1, "--logit-bias is not valid JSON"),
        (["hi", "--raw", "--system", "x"], 1, "--raw"),
        ([""], 1, "empty"),
        (["x" * 600], 1, "the context is 512"),
        (["hi", "--threads", "many"], 2, "--threads"),
        (["hi", "--bogus"], 2, "--bogus"),
        ([], 2, "PROMPT"),
    ],
)
def test_a_mistake_is_one_line(tiny, arguments, status, cause):
    done = treadle_command("run", "-m", tiny.folder, *arguments, status=status)
    [line] = [line for line in done.stderr.splitlines() if ": context " not in line]
    assert line.startswith("treadle: ")
    assert cause in line
    assert done.stdout == ""


def test_a_bad_prompt_does_not_stop_the_others(tiny):
    done = treadle_command("run", "-m", tiny.folder, "--json", "", "fine", status=1)
    _, bad, good = json_lines(done.stdout)
    assert (bad["finish_reason"], bad["error"]) == ("error", "the prompt is empty")
    assert good["generated_token_ids"]


@pytest.mark.parametrize("how", ["interrupt", "closed pipe"])
def test_it_stops_quietly_in_mid_reply(smol, how):
    line = command_line("run", "-m", smol, "Hi", "--ignore-eos", "--max-new-tokens", 8000)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
            assert len(process.stdout.read()) < 1000
        process.stdout.close()
        assert process.wait(60) == (130 if how == "interrupt" else 1)
        assert b"Error" not in process.stderr.read()


def test_a_schema_shapes_the_answer_and_reasoning_goes_aside(tiny, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": [1]}')
    done = treadle_command(
        "run", "-m", tiny.folder, "Hi", "--json-schema", tmp_path / "schema.json"
    )
    assert done.stdout == "[1]\n"
    letter = treadle.load_tokenizer(tiny.folder).token_to_id("x")
    flags = ["--chat-template", "{{ '<think>' }}", "--logit-bias", f'{{"{letter}": 99}}']
    done = treadle_command("run", "-m", tiny.folder, "Hi", "--json-schema", "{}", *flags, status=1)
    assert (done.stdout, "x" * 128 in done.stderr) == ("\n", True)
    assert "cut before the end of its JSON, by the end of the context, at 512" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_json_may_be_longer_than_the_default_limit(tiny, flags, capsys):
    schema = json.dumps({"const": "z" * 200})
    assert dispatch(["run", "-m", str(tiny.folder), "Hi", "--json-schema", schema, *flags]) == 0
    assert json.loads(capsys.readouterr().out) == "z" * 200


@pytest.mark.parametrize(
    ("value", "flags", "cause"),
    [
        ("abcdef", "--max-new-tokens 4", "the limit of 4 tokens"),
        ("abcdef", "--max-new-tokens 4 --json", "the limit of 4 tokens"),
        ("abcdef", "--max-new-tokens 4 --n 2", "the limit of 4 tokens"),
        (123456, "--max-new-tokens 4", "the limit of 4 tokens"),
        ("abcdef", "--max-new-tokens 8", None),  # only the end token is missing
    ],
)
def test_cut_json_is_a_failure(tiny, value, flags, cause, capsys):
    arguments = ["-m", str(tiny.folder), "Hi", "--json-schema", json.dumps({"const": value})]
    assert dispatch(["run", *arguments, *flags.split()]) == bool(cause)
    out, err = capsys.readouterr()
    assert cause in err if cause else json.loads(out) == value
    if "--json" in flags:
        assert cause in json_lines(out)[-1]["error"]
