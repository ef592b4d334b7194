import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.cluster import LOOPBACK, assert_all_end, hosts_of
from tests.support.commands import json_lines, treadle_command, user

psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.extended

FLAGS = ["--seed", 1, "--max-new-tokens", 60, "--ignore-eos", "--threads", 1]
ODD_LINES = [
    '{"prompt": "cut',
    '{"id": "a", "prompt": "h\\u00e9llo\\u2028", "seed": 18446744073709551615, "logprobs": 2}',
    '{"prompt": "half a pair \\ud800"}',
    '{"prompt": [5, 6], "n": 2, "logit_bias": {"7": -Infinity}}',
    '{"id": 7, "prompt": "x", "top_pp": 1}',
    json.dumps({"messages": [user("hi")], "options": {"temperature": 0}}),
]
# The command, with a hook that runs in a worker before each chunk, or here at each answer.
HOOKED = """
import os, signal, sys
from treadle import cluster
from treadle.cli import main

def die(marker=None):
    try:
        marker and open(marker, "x")
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)

def answer(job, work, requests, on_answer, answer=cluster.BatchJob.answer):
    def hooked_work(model, chunk, report):
        rows = [index for index, _ in chunk]
        {before_chunk}
        work(model, chunk, report)

    def hooked_answer(index, value):
        {at_answer}
        on_answer(index, value)

    answer(job, hooked_work, requests, hooked_answer)

cluster.BatchJob.answer = answer
main()
"""


def write_job(folder, rows):
    lines = [*ODD_LINES, *(json.dumps({"prompt": f"prompt {i}"}) for i in range(rows))]
    (folder / "in.jsonl").write_text("\n".join(lines))
    return folder / "in.jsonl"


def hooked(*arguments, before_chunk="", at_answer=""):
    script = HOOKED.format(before_chunk=before_chunk, at_answer=at_answer)
    return [sys.executable, "-c", script, *map(str, arguments)]


def test_a_job_that_loses_one_of_two_workers_gives_the_local_file(tiny, cluster, tmp_path):
    job = ["batch", "-m", tiny.folder, write_job(tmp_path, 40), *FLAGS, "--output"]
    treadle_command(*job, tmp_path / "here.jsonl", status=1)
    output = tmp_path / "ray.jsonl"
    marker = tmp_path / "died"
    on_ray = ["--ray", cluster.address, "--workers", 2]
    command = hooked(*job, output, *on_ray, before_chunk=f"25 in rows and die({str(marker)!r})")
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True, timeout=300)
    errors = done.stderr
    assert done.returncode == 1, errors
    assert marker.exists()
    assert output.read_bytes() == (tmp_path / "here.jsonl").read_bytes()
    assert sum("error" in row for row in json_lines(output.read_text().replace("\u2028", ""))) == 3
    assert errors.splitlines()[0].endswith("2 workers with 1 CPU each")
    assert len(errors.splitlines()) == 6  # that line, the bar, three causes and the totals


@pytest.mark.thorough
def test_a_chunk_that_kills_every_worker_ends_the_job(tiny, cluster, tmp_path):
    (tmp_path / "in.txt").write_text("Name a fabric.")
    job = ["batch", "-m", tiny.folder, tmp_path / "in.txt", "-o", tmp_path / "out.jsonl"]
    command = hooked(*job, "--ray", cluster.address, before_chunk="die()")
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("treadle: 3 workers died over rows 0 to 0")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "./absent"], "treadle: the worker on .*: there is no file or folder ./absent"),
        (["--top-p", 7], "treadle: top_p must be"),
        (["--workers", 3], r"treadle: the cluster has no room for 3 workers with 1 CPU each \(2 "),
    ],
)
@pytest.mark.thorough
def test_what_cannot_work_is_one_line_and_makes_no_file(tiny, cluster, tmp_path, flags, cause):
    job = ["batch", "-m", tiny.folder, write_job(tmp_path, 1), "-o", tmp_path / "out.jsonl", *flags]
    env = cluster.env | ({"TREADLE_RAY_WAIT": "1"} if "--workers" in flags else {})
    done = treadle_command(*job, "--ray", cluster.address, env=env, status=1)
    assert re.match(cause, done.stderr), done.stderr
    assert done.stderr.count("\n") == 1
    assert not (tmp_path / "out.jsonl").exists()


def test_a_private_cluster_resumes_a_local_job_and_stays_on_loopback(tiny, tmp_path):
    pytest.importorskip("ray")
    shutil.copytree(tiny.folder, tmp_path / "model")
    job = ["batch", "-m", "model", write_job(tmp_path, 20).name, *FLAGS, "-o", "out.jsonl"]
    treadle_command(*job, cwd=tmp_path, status=1)
    rows = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    rows[1] = rows[1].replace(b'"length"', b'"kept"')
    (tmp_path / "out.jsonl").write_bytes(b"".join(rows[:10]) + rows[10][:30])

    pause = "print('at work', file=sys.__stdout__, flush=True); sys.stdin.read()"
    command = hooked(*job, "--ray", "local", "--workers", 2, at_answer=pause)
    # Any web request to another host, such as a cloud's metadata service, would end here instead.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with psutil.Popen(command, cwd=tmp_path, env=env, text=True, **pipes) as process:
            assert process.stdout.readline() == "at work\n"
            children, hosts = process.children(recursive=True), hosts_of(process)
            commands = dict(filter(None, map(command_of, children)))
            [raylet] = [each for each, line in commands.items() if line[0].endswith("raylet")]
            settings = raylet.environ()
            process.communicate(timeout=300)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert process.returncode == 1
    assert (tmp_path / "out.jsonl").read_bytes() == b"".join(rows)
    assert "127.0.0.1" in hosts <= LOOPBACK
    assert settings["RAY_AUTH_MODE"] == "token"
    assert len(settings["RAY_AUTH_TOKEN"]) == 64
    assert not any(word.endswith("dashboard.py") for line in commands.values() for word in line)
    assert not os.path.exists(settings["RAY_TMPDIR"])  # noqa: PTH110
    assert_all_end(children)


def command_of(process):
    with suppress(psutil.NoSuchProcess):
        return (line := process.cmdline()) and (process, line)
