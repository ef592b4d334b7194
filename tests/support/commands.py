"""Runs the real `treadle` command."""

import json
import signal
import subprocess
import sys


def command_line(*arguments):
    return [sys.executable, "-m", "treadle", *map(str, arguments)]


def treadle_command(*arguments, status=0, **options):
    done = subprocess.run(command_line(*arguments), capture_output=True, timeout=300, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def killed_at_byte(size, *arguments):
    """Runs the command until it writes past `size` bytes of a file, when the kernel kills it."""
    code = f"""import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
from treadle.cli import main
main()"""
    line = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, timeout=300)
    assert done.returncode == -signal.SIGXFSZ, done.stderr


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def user(text):
    return {"role": "user", "content": text}
