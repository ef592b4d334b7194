"""Treadle runs as a user with no account, with no network, and on a read-only file system."""

import json
import os
import re
import subprocess
import sys

import pytest
from huggingface_hub import constants

from tests.support.commands import command_line, treadle_command

pytestmark = pytest.mark.extended

# It runs in mount and network namespaces of its own, and `bind` keeps each remount within them.
# The user may read every file, because Python and the models may be in root's private folders.
LOCK_DOWN = """
ip link set lo up
for folder in / /tmp /var/tmp /dev/shm .; do
  mount -o remount,bind,ro "$(stat --format %m $folder)"
done
exec setpriv --reuid 54321 --regid 54321 --clear-groups \
  --inh-caps +dac_read_search --ambient-caps +dac_read_search "$@"
"""
GREEDY = "--temperature", 0, "--max-new-tokens", 12, "--threads", 1


def locked_down(*command):
    return ["unshare", "--mount", "--net", "sh", "-ec", LOCK_DOWN, "sh", *command]


def environment(**more):
    """Without HOME, as the user has none."""
    return {"PATH": os.environ["PATH"], **more}


def output(command, **variables):
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def _namespaces():
    if sys.platform != "linux" or subprocess.run(locked_down("true")).returncode:
        pytest.skip("needs root on Linux, and iproute2")


def test_the_lock_holds():
    script = """
import os, socket, tempfile
print(os.getuid(), [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))])
print(all(os.statvfs(path).f_flag & os.ST_RDONLY for path in ("/", "/tmp", "/dev/shm", ".")))
"""
    assert output(locked_down(sys.executable, "-c", script)).split() == ["54321", "[]", "True"]


def test_the_default_model_runs_once_downloaded(smol):
    run = command_line("run", *GREEDY, "What is the capital of France?")
    assert "Paris" in output(locked_down(*run), HF_HUB_CACHE=constants.HF_HUB_CACHE)


@pytest.mark.parametrize("options", [(), ("--mmap",), ("--quantize", "q8_0")], ids=" ".join)
def test_run_gives_what_it_gives_elsewhere(tiny, options):
    run = "run", "-m", tiny.folder, *GREEDY, *options, "Hello"
    assert output(locked_down(*command_line(*run))) == treadle_command(*run).stdout


def test_serve_answers(tiny):
    ask = """
import sys, urllib.request as web
headers = {"Content-Type": "application/json"}
body = b'{"prompt": "Hello", "max_tokens": 3, "ignore_eos": true}'
assert b"<html" in web.urlopen(sys.argv[1]).read()
print(web.urlopen(web.Request(sys.argv[1] + "/v1/completions", body, headers)).read().decode())
"""
    serve = command_line("serve", "-m", tiny.folder, "--threads", 1)
    with subprocess.Popen(
        locked_down(*serve), env=environment(), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", said)):
                said += (line := server.stderr.readline())
                assert line, said
            beside = "nsenter", "--net", f"--target={server.pid}"
            reply = json.loads(output([*beside, sys.executable, "-c", ask, address[0]]))
        finally:
            server.terminate()
    assert reply["usage"]["completion_tokens"] == 3
