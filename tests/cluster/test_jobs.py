import json
import re
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.support.cluster import workers_of
from tests.support.commands import command_line, json_lines, treadle_command, user
from tests.support.server import wait_for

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
WORKER = "MapWorker"


def write_job(folder, rows):
    lines = [*ODD_LINES, *(json.dumps({"prompt": f"prompt {i}"}) for i in range(rows))]
    (folder / "in.jsonl").write_text("\n".join(lines))
    return folder / "in.jsonl"


def rows_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_a_job_that_loses_one_of_two_workers_gives_the_local_file(tiny, cluster, tmp_path):
    job = ["batch", "-m", tiny.folder, write_job(tmp_path, 2500), *FLAGS, "--output"]
    treadle_command(*job, tmp_path / "here.jsonl", status=1)
    output = tmp_path / "ray.jsonl"
    command = command_line(*job, output, "--ray", cluster.address, "--workers", 2)
    with subprocess.Popen(command, env=cluster.env, stderr=subprocess.PIPE, text=True) as process:

        def both_at_work():
            assert process.poll() is None, process.stderr.read()
            busy = workers_of(cluster.process, WORKER)
            return rows_in(output) > 0 and len(busy) == 2 and busy

        wait_for(both_at_work)[0].kill()
        assert rows_in(output) < 2000
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1, errors
    assert output.read_bytes() == (tmp_path / "here.jsonl").read_bytes()
    assert sum("error" in row for row in json_lines(output.read_text().replace("\u2028", ""))) == 3
    assert errors.splitlines()[0].endswith("2 workers with 1 CPU each")
    assert len(errors.splitlines()) == 6  # that line, the bar, three causes and the totals


def test_a_chunk_that_kills_every_worker_ends_the_job(tiny, cluster, tmp_path):
    (tmp_path / "in.txt").write_text("Name a fabric.")
    slow = ["--n", 4096, "--max-active", 1, "--max-new-tokens", 100, "--ignore-eos"]
    job = ["batch", "-m", tiny.folder, tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", *slow]
    command = command_line(*job, "--ray", cluster.address)
    with subprocess.Popen(command, env=cluster.env, stderr=subprocess.PIPE, text=True) as process:
        began = {}

        def kill_whoever_works():
            for worker in workers_of(cluster.process, f"{WORKER}(Map(BatchWorker)).submit"):
                with suppress(psutil.NoSuchProcess):
                    used = worker.cpu_times().user
                    if used > began.setdefault(worker.pid, used) + 0.5:
                        worker.kill()
            return process.poll() is not None

        wait_for(kill_whoever_works)
        errors = process.stderr.read()
    assert process.returncode == 1
    assert errors.splitlines()[-1].startswith("treadle: 3 workers died over rows 0 to 0")
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "./absent"], "treadle: the worker on .*: there is no file or folder ./absent"),
        (["--top-p", 7], "treadle: top_p must be"),
        (["--workers", 3], r"treadle: the cluster has no room for 3 workers with 1 CPU each \(2 "),
    ],
)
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

    seen, commands, hosts = set(), set(), set()
    command = command_line(*job, "--ray", "local", "--workers", 2)
    with psutil.Popen(command, cwd=tmp_path) as process:

        def watch():
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    seen.add(each)
                    commands.update(each.cmdline()[:3])
                    for socket in each.net_connections():
                        hosts.update(end.ip for end in (socket.laddr, socket.raddr) if end)
            return process.poll() is not None

        wait_for(watch)
    assert process.returncode == 1
    assert (tmp_path / "out.jsonl").read_bytes() == b"".join(rows)
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert any(word.endswith("raylet") for word in commands)
    assert not any(word.endswith("dashboard.py") for word in commands)  # it asks clouds who we are
    wait_for(lambda: not any(map(is_alive, seen)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
