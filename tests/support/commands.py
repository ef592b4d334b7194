"""Runs the real `treadle` command."""

import json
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


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def user(text):
    return {"role": "user", "content": text}
