"""One response from those of all the replicas."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import JSONResponse, Response

from treadle.cluster.links import Whole
from treadle.server.errors import ApiError

Answers = Mapping[int, Whole]  # by replica, without those that are down


def no_replica() -> ApiError:
    return ApiError("no replica answers: Ray starts new ones when it has room", 503)


def health(faults: Sequence[str | None], replicas: int) -> Response:
    """Healthy while any replica is, or a load balancer would take them all away for one.

    `faults` has an entry for each replica that answers.
    """
    counts = {"replicas": replicas, "ready": faults.count(None)}
    if counts["ready"]:
        return JSONResponse({"status": "ok", **counts})
    error = faults[0] if faults else str(no_replica())
    return JSONResponse({"status": "error", "error": error, **counts}, 503)


def deep_health(answers: Answers, replicas: int) -> Response:
    ready = [None for answer in answers.values() if answer.status == 200]
    return worst(answers) if answers and not ready else health(ready, replicas)


def worst(answers: Answers) -> Response:
    if not answers:
        raise no_replica()
    status, body = max(answers.values(), key=lambda answer: answer.status)
    return Response(body, status, media_type="application/json")


def metrics(answers: Answers, replicas: int) -> Response:
    return Response(generate_latest(_Merged(answers, replicas)), media_type=CONTENT_TYPE_LATEST)


class _Merged:
    """Every series of every replica, with a label that says whose it is."""

    def __init__(self, answers: Answers, replicas: int) -> None:
        self._texts = {n: each.body.decode() for n, each in answers.items() if each.status == 200}
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("treadle_replica_up", "Whether it answers.", labels=["replica"])
        for number in range(self._replicas):
            up.add_metric([str(number)], number in self._texts)
        yield up
        merged: dict[str, Metric] = {}
        for number, text in self._texts.items():
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels["replica"] = str(number)
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        yield from merged.values()
