"""Stops a Python client before it looks up or calls any address but the test server's.

Python imports this first, from PYTHONPATH. Clients swallow errors, so each attempt is also logged.
"""

import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

_SERVER = urlsplit(os.environ["SERVER_URL"])


def _check(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        address = arguments[1]  # None, on a socket that is connected already
    elif event == "socket.getaddrinfo":
        address = os.fsdecode(arguments[0] or ""), int(arguments[1] or 0)
    elif event in ("socket.gethostbyname", "socket.gethostbyaddr"):
        address = arguments[0], _SERVER.port
    else:
        return
    if address not in (None, (_SERVER.hostname, _SERVER.port)):
        with Path(os.environ["STRAY_LOG"]).open("a") as log:
            print(address, file=log)
        raise PermissionError(f"{address} is not the test server")


sys.addaudithook(_check)
