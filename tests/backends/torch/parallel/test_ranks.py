"""Real processes, over gloo on loopback."""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

import treadle
from tests.support.devices import backend_of
from tests.support.families import IDS
from tests.support.features import ids
from tests.support.pictures import noise
from tests.support.qwen3_5 import IMAGE_PAD, VISION_END, VISION_START, tiny_qwen3_5
from tests.support.references import reference_greedy, reference_logits, relative_error
from tests.support.tiny import tiny_llama
from treadle.backends.torch.parallel import backend

TWO = {"backend": "torch", "tensor_parallel": 2, "kv_type": "f32", "threads": 1}
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": 400}
extended = pytest.mark.extended


def followers():
    children = [child for child in psutil.Process().children() if not has_ended(child)]
    return [child for child in children if "parallel.follower" in " ".join(child.cmdline())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_end(processes):
    """Unlike `Process.wait`, it does not also wait for some other parent to reap them."""
    assert processes
    if not psutil.LINUX:
        assert not psutil.wait_procs(processes, 120)[1]
    for process in processes if psutil.LINUX else ():
        with suppress(ProcessLookupError), os.fdopen(os.pidfd_open(process.pid)) as ended:
            assert select.select([ended], [], [], 120)[0]


def thread_names():
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # it has just ended
            yield path.read_text()


def tokens(outs):
    return [out.error or out.token_ids for out in outs]


def test_two_ranks_are_the_model_until_one_is_killed(tiny):
    with treadle.load(tiny.folder, overlap=True, warmup=True, **TWO) as model:
        assert relative_error(model.logits(IDS), reference_logits(tiny.reference, IDS)) < 1e-4
        expected = reference_greedy(tiny.reference, IDS, 12)
        assert model.generate(IDS, **GREEDY).token_ids == expected

        graphs = backend_of(model)._own.graphs
        graphs.replays["a shape"] = print  # NCCL could not end while a graph was left
        [follower] = followers()
        sockets = follower.net_connections() + psutil.Process().net_connections()
        assert follower.net_connections()
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {"127.0.0.1"}

        stream = model.stream(IDS, **ENDLESS)
        next(stream)
        assert model.manager().is_running()
        follower.kill()
        with pytest.raises(treadle.TreadleError, match="rank 1 has died"):
            list(stream)
        assert not model.manager().is_running()
        with pytest.raises(treadle.TreadleError, match=r"rank 1 has died.*load the model again"):
            model.generate(IDS)
    assert not graphs.replays
    # One of gloo's that was still there when Python exits could abort the process.
    assert not any("gloo" in name for name in thread_names())


@extended
def test_caches_images_and_sessions_span_the_ranks(tmp_path):
    """Three ranks, of which one has two KV heads and the others one."""
    tiny_qwen3_5(folder := tmp_path / "model", vision=True, moe=True)
    tight = {"kv_cache_pages": 8, "swap_mib": 64, "admission_margin": 0, "overlap": True}
    alone = treadle.load(folder, kv_type="f32", threads=1)
    with treadle.load(folder, **TWO | tight | {"tensor_parallel": 3}) as model:
        prompts, longer = [ids(30, seed) for seed in range(4)], GREEDY | {"max_new_tokens": 24}
        outs = model.generate_batch(prompts, **longer)
        assert tokens(outs) == tokens(alone.generate_batch(prompts, **longer))
        assert model.stats().swaps

        seeing, image = [30, VISION_START, IMAGE_PAD, VISION_END, 40], [noise(64, 96)]
        expected = alone.logits(seeing, images=image)
        assert relative_error(model.logits(seeing, images=image), expected) < 1e-4
        assert tokens([model.generate(seeing, images=image, **GREEDY)]) == tokens(
            [alone.generate(seeing, images=image, **GREEDY)]
        )

        session = model.session()
        session.feed(ids(41, 9))
        session.save(tmp_path / "session")
        expected = alone.logits([*ids(41, 9), 50])[-1]
        assert relative_error(session.fork().feed([50]), expected) < 1e-4
        model.generate(ids(120, 7), max_new_tokens=2)  # which takes every page
        cached = model.stats().cached_tokens
        assert relative_error(model.load_session(tmp_path / "session").feed([50]), expected) < 1e-4
        assert model.stats().cached_tokens == cached + 40 + 41  # from the file, then fed
        processes = followers()
    assert [*map(has_ended, processes)] == [True, True]


@extended
def test_weights_are_updated_on_every_rank_or_on_none(tiny, tmp_path, monkeypatch):
    other = tiny_llama(tmp_path, seed=1)
    model = treadle.load(tiny.folder, **TWO)

    def no_room(*arguments, **options):
        raise treadle.ResourceError("no room")

    def refuse(model, weights):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "TorchBackend", no_room)
            with pytest.raises(treadle.ResourceError, match="no room"):
                model.update_weights(weights)

    refuse(model, other.state_dict())
    assert relative_error(model.logits(IDS), reference_logits(tiny.reference, IDS)) < 1e-4
    model.update_weights(other.state_dict())
    refuse(model, tiny.reference.state_dict())  # before any step has used the last update
    assert relative_error(model.logits(IDS), reference_logits(other, IDS)) < 1e-4

    processes = followers()
    del model  # without closing it
    gc.collect()
    wait_for_end(processes)


@extended
@pytest.mark.thorough
def test_a_pause_may_outlast_the_timeout_but_a_stuck_rank_may_not(tiny):
    with treadle.load(tiny.folder, rank_timeout=4, **TWO) as model:
        manager, [follower] = model.manager(), followers()
        expected = model.generate(IDS, **GREEDY).token_ids
        with manager.pause():
            request = manager.add_request(IDS, **GREEDY)
            assert not manager.join(timeout=5)
        assert manager.get_result(request).token_ids == expected

        follower.send_signal(signal.SIGSTOP)
        with pytest.raises(treadle.TreadleError, match=r"within 4 s.*rank_timeout"):
            model.generate(IDS, **GREEDY)
        wait_for_end([follower])


@extended
@pytest.mark.thorough
def test_a_timeout_is_named_even_if_gloo_notices_it_first(tiny, monkeypatch):
    monkeypatch.setattr(backend.Ranks, "_watch", lambda ranks: None)
    with treadle.load(tiny.folder, rank_timeout=4, **TWO) as model:
        followers()[0].send_signal(signal.SIGSTOP)
        with pytest.raises(treadle.TreadleError, match=r"within 4 s.*rank_timeout"):
            model.generate(IDS, **GREEDY)


DRIVER = """
import json, os, sys, treadle
model = treadle.load(sys.argv[1], **json.loads(sys.argv[2]))
print(json.dumps(model.logits(json.loads(sys.argv[3])).tolist()), flush=True)
"""


@extended
def test_ranks_do_not_outlive_a_killed_driver_even_if_it_forked(tiny):
    script = DRIVER + "if not os.fork(): print(os.getpid(), flush=True)\nsys.stdin.read()"
    command = [sys.executable, "-c", script, tiny.folder, json.dumps(TWO), "[5]"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        forked = int(driver.stdout.readline())
        ranks = [child for child in psutil.Process(driver.pid).children() if child.pid != forked]
        assert len(ranks) == 1
        driver.kill()
        wait_for_end(ranks)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*arguments):
    port = free_port()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return [*command, *arguments]


@extended
def test_under_torchrun_only_rank_0_gets_the_model(tiny, tmp_path):
    (script := tmp_path / "driver.py").write_text(DRIVER)
    command = torchrun(script, tiny.folder, json.dumps(TWO), json.dumps(IDS))
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    [line] = done.stdout.splitlines()
    assert relative_error(np.array(json.loads(line)), reference_logits(tiny.reference, IDS)) < 1e-4


@extended
def test_under_torchrun_only_rank_0_takes_the_servers_port(tiny):
    flags = ["--backend=torch", "--tensor-parallel=2", "--threads=1", f"--port={free_port()}"]
    command = torchrun("-m", "treadle", "serve", f"--model={tiny.folder}", *flags)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            address = next(line for line in job.stderr if "Serving on" in line).split()[-1]
            ranks = psutil.Process(job.pid).children()
            body = {"prompt": "the", "max_tokens": 3, "ignore_eos": True}
            reply = httpx.post(f"{address}/v1/completions", json=body, timeout=120, trust_env=False)
        finally:
            job.terminate()
            job.communicate(timeout=120)
    assert reply.json()["usage"]["completion_tokens"] == 3
    wait_for_end(ranks)


def test_a_size_that_is_not_torchruns_is_refused(tiny, monkeypatch):
    job = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    monkeypatch.setattr(os, "environ", os.environ | job)
    with pytest.raises(treadle.InputError, match="tensor_parallel=2, but torchrun started 4"):
        treadle.load(tiny.folder, **TWO)


def test_more_ranks_than_anything_divides_into_are_refused(tiny):
    with pytest.raises(treadle.InputError, match="tensor_parallel=7 would divide nothing"):
        treadle.load(tiny.folder, **TWO | {"tensor_parallel": 7})


@pytest.mark.gpu
@pytest.mark.parametrize("is_killed", [False, True])
def test_two_gpus_over_nccl(tiny, is_killed):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with treadle.load(tiny.folder, device="cuda", dtype="f32", **TWO) as model:
        assert relative_error(model.logits(IDS), reference_logits(tiny.reference, IDS)) < 1e-4
        expected = reference_greedy(tiny.reference, IDS, 12)
        assert model.generate(IDS, **GREEDY).token_ids == expected
        if is_killed:
            followers()[0].kill()
            with pytest.raises(treadle.TreadleError, match="rank 1 has died"):
                model.generate(IDS, **GREEDY)
