"""What every client is asked to do. Each program prints what it got, as one line of JSON."""

import json
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

URL = os.environ["SERVER_URL"]
_GIVEN = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
SYSTEM, QUESTION, TEXTS = _GIVEN["system"], _GIVEN["question"], _GIVEN["texts"]
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
City = Literal[*_GIVEN["cities"]]


class Trip(BaseModel):
    """A journey."""

    start: City
    end: City


def weather(city: str) -> str:
    """The forecast for a city."""
    return f"{_GIVEN['forecast']} in {city}"


def report(**results):
    print(json.dumps(results))
