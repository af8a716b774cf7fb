"""Where responses are, when each worker stores its own."""

import collections
import re

from tokenmill.errors import RequestError
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.router.worker import Worker

_MOST = 100_000


def stored_id(path: str) -> str | None:
    """The response that a path is about."""
    return match[1] if (match := re.match("/v1/responses/([^/]+)", path)) else None


class ResponseAffinity:
    """Remembers which worker stored each response, so that its later requests go there.

    It keeps URLs, since a worker can leave the fleet and come back with its store.
    """

    def __init__(self, workers: list[Worker]) -> None:
        self._workers = workers  # The fleet's own list, which changes.
        self._urls = collections.OrderedDict[tuple[str, str], str]()

    def remember(self, tenant: str, id: object, worker: Worker) -> None:
        """`id` is whatever the worker's reply has shown so far."""
        if isinstance(id, str):
            self._urls[tenant, id] = worker.url
            if len(self._urls) > _MOST:
                self._urls.popitem(last=False)

    def find(self, tenant: str, id: str) -> Worker | None:
        url = self._urls.get((tenant, id))
        return next((worker for worker in self._workers if worker.url == url), None)

    def require(self, tenant: str, id: str, param: str | None = None) -> Worker:
        if worker := self.find(tenant, id):
            return worker
        raise RequestError("this router knows no worker that has that response", param, "not_found")

    def previous(self, tenant: str, body: ResponsesBody, no_conversations: str) -> list[Worker]:
        """The one worker that has the response which this request continues, if it names one."""
        if body.conversation:
            raise RequestError(no_conversations, "conversation")
        if not body.previous_response_id:
            return []
        return [self.require(tenant, body.previous_response_id, "previous_response_id")]
