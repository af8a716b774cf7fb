"""Where responses are, when each worker stores its own."""

import collections
import re

from tokenmill.errors import RequestError
from tokenmill.router.fleet import Fleet
from tokenmill.router.worker import Worker

_MOST = 100_000


def stored_id(path: str) -> str | None:
    """The response that a path is about."""
    return match[1] if (match := re.match("/v1/responses/([^/]+)", path)) else None


class ResponseAffinity:
    """It keeps URLs, since a worker can leave the fleet and come back with its store."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._urls = collections.OrderedDict[tuple[str, str], str]()

    def remember(self, tenant: str, id: object, worker: Worker) -> None:
        """`id` is whatever the worker's reply has shown so far."""
        if isinstance(id, str):
            self._urls[tenant, id] = worker.url
            if len(self._urls) > _MOST:
                self._urls.popitem(last=False)

    def find(self, tenant: str, id: str) -> Worker | None:
        url = self._urls.get((tenant, id))
        return next((worker for worker in self._fleet.workers if worker.url == url), None)

    def require(self, tenant: str, id: str, param: str | None = None) -> Worker:
        if home := self.find(tenant, id):
            return home
        raise RequestError("this router knows no worker that has that response", param, "not_found")
