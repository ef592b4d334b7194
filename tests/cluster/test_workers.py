import socket
import subprocess
import sys
import threading

import pytest

import treadle
from tests.support.commands import treadle_command
from treadle.cluster import anchored, connection
from treadle.cluster.workers import WorkerPlan, plan

CPU_NODES = [{}, {"CPU": 16}, {"CPU": 8}]
GPU_NODES = [{"CPU": 4}, {"CPU": 32, "GPU": 4}, {"CPU": 32, "GPU": 3}]


@pytest.mark.parametrize(
    ("options", "count", "nodes", "expected"),
    [
        ({}, None, CPU_NODES, (2, 8, 0)),
        ({}, 1, CPU_NODES, (1, 16, 0)),
        ({}, 4, CPU_NODES, (4, 5, 0)),
        ({}, 99, CPU_NODES, (99, 1, 0)),
        ({"threads": 12}, None, CPU_NODES, (1, 12, 0)),
        ({"device": "auto"}, 3, CPU_NODES, (3, 8, 0)),
        ({"device": "mps"}, 3, CPU_NODES, (3, 8, 0)),
        ({"device": "cuda"}, None, CPU_NODES, (1, 1, 1)),
        ({"device": "auto"}, None, GPU_NODES, (7, 1, 1)),
        ({"device": "cuda", "tensor_parallel": 2}, None, GPU_NODES, (3, 2, 2)),
        ({"device": "cuda", "gpu_layers": 4}, None, GPU_NODES, (7, 8, 1)),
        ({"device": "cpu"}, 2, GPU_NODES, (2, 32, 0)),
    ],
)
def test_workers_ask_for_what_the_load_options_imply(options, count, nodes, expected):
    assert plan(options, count, nodes) == WorkerPlan(*expected)


@pytest.mark.parametrize(
    ("options", "count", "cause"),
    [
        ({"device": "cuda:1"}, 1, "use --device cuda"),
        ({"threads": 0}, 1, "threads must be"),
        ({"tensor_parallel": -1}, 1, "tensor_parallel must be"),
        ({}, 0, "number of workers"),
    ],
)
def test_an_impossible_plan_is_refused(options, count, cause):
    with pytest.raises(treadle.InputError, match=cause):
        plan(options, count, CPU_NODES)


def test_paths_are_made_absolute_and_hub_ids_are_not(tmp_path, monkeypatch):
    (tmp_path / "models/small").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert anchored("models/small") == f"{tmp_path}/models/small"
    assert anchored("models/small:Q8_0") == f"{tmp_path}/models/small:Q8_0"
    assert anchored("owner/repo:Q8_0") == "owner/repo:Q8_0"


@pytest.mark.parametrize("address", ["", "head", ":1", "head:port", "head:65536", "ray://head:1"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(treadle.InputError, match="HOST:PORT"), connection.joined_cluster(address):
        pass


@pytest.fixture
def job(tmp_path):
    (tmp_path / "in.txt").write_text("Name a fabric.")
    return ["batch", "-m", tmp_path, tmp_path / "in.txt", "-o", tmp_path / "out.jsonl"]


def test_an_address_where_nothing_listens_is_one_line(job):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = treadle_command(*job, "--ray", address, status=1)
    assert done.stderr == f"treadle: cannot reach Ray at {address}: Connection refused\n"


def test_a_web_server_is_not_taken_for_ray():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def refuse():
            with server.accept()[0] as client:
                client.recv(1024)
                client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=refuse, daemon=True).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with (
            pytest.raises(treadle.ResourceError, match="is not Ray's head"),
            connection.joined_cluster(address),
        ):
            pass


def test_a_missing_extra_is_one_line(job):
    without = "import sys; sys.modules['ray'] = None; from treadle.cli import main; main()"
    command = [sys.executable, "-c", without, *job, "--ray", "local"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "treadle: --ray needs ray, which is missing: pip install 'treadle[ray]'\n"


def test_workers_need_a_cluster(job):
    assert "--workers needs --ray" in treadle_command(*job, "--workers", 2, status=1).stderr


def test_our_error_is_found_in_what_ray_reports():
    text = "\x1b[36mray::x()\x1b[39m\n  File 'a'\ntreadle.errors.ModelError: no file\n\nmore"
    error = connection.explained("it", RuntimeError(text))
    assert (type(error), str(error)) == (treadle.ModelError, "no file")
    error = connection.explained("it", RuntimeError("Traceback:\n  x\nKeyError: 3\n"))
    assert str(error) == "it failed on Ray: KeyError: 3"


def test_no_private_cluster_starts_once_ray_has_read_its_settings(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    with (
        pytest.raises(treadle.ResourceError, match="cannot keep Ray on loopback"),
        connection.private_cluster(1),
    ):
        pass
