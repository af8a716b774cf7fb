"""Draws and scores a step's tokens on the device, and brings only the results to the host."""

import itertools
import math
from array import array
from types import ModuleType

import torch

from tokenmill.backends.interface import Results, SampledToken, SampleRequest
from tokenmill.backends.torch.head import OutputHead
from tokenmill.backends.torch.staging import download, upload

# Logits are made for this many rows at a time, which bounds their memory when scoring a prompt.
SLICE_REQUESTS = 256


class Sampler:
    """Answers `SampleRequest`s from a head's logits. Ids from `usable_ids` on are never drawn."""

    def __init__(
        self, head: OutputHead, kernels: ModuleType, usable_ids: int, routes: torch.Tensor
    ) -> None:
        self._head, self._kernels, self._usable, self._routes = head, kernels, usable_ids, routes
        self._device = routes.device
        self._all_logits: torch.Tensor | None = None
        self.drawn = torch.empty(0, device=self._device)  # The last call's tokens.

    def begin_step(self, rows: int, has_drafts: bool) -> None:
        """Drafts are sampled in rounds, which share one reading of the head's weights."""
        whole = has_drafts and rows <= SLICE_REQUESTS
        self._all_logits = self._head.logits(list(range(rows))) if whole else None

    def sample(self, requests: list[SampleRequest]) -> Results:
        """Queues the work. The results may be read only once the stream has done it."""
        starts = range(0, len(requests), SLICE_REQUESTS)
        most = min(max([request.top for request in requests], default=0), self._usable)
        parts = [self._table(requests[at : at + SLICE_REQUESTS], most) for at in starts]
        table = parts[0] if len(parts) == 1 else torch.cat(parts or [self.drawn.new_empty(0, 4)])
        self.drawn, numbers, routes = table[:, 0], download(table), None
        if rows := array("i", [request.row for request in requests if request.routes]):
            routes = download(self._routes[upload(rows, self._device)])

        def results() -> list[SampledToken | None]:
            tokens, logprobs, ranks = numbers.numpy().T[:3].tolist()
            if not most and routes is None and all(map(math.isfinite, logprobs)):
                tops: list[list[tuple[int, float]]] = [[] for _ in tokens]
                return list(map(SampledToken, map(int, tokens), logprobs, map(int, ranks), tops))
            listed = iter(() if routes is None else routes.tolist())
            each = [next(listed) if request.routes else None for request in requests]
            return list(map(_sampled, requests, numbers.tolist(), each))

        return results

    def _table(self, requests: list[SampleRequest], top: int) -> torch.Tensor:
        """The kernel's four columns, then the likeliest ids, each with its log-probability."""
        logits, places = self._all_logits, [request.row for request in requests]
        if logits is None:
            place = dict(zip(dict.fromkeys(places), itertools.count()))
            logits, places = self._head.logits(list(place)), [place[row] for row in places]
        is_raw = not [request for request in requests if request.processed or request.logits]
        scores = None if is_raw else logits.new_empty(len(requests), self._usable)
        table: torch.Tensor = self._kernels.sample(logits, self._usable, places, requests, scores)
        if not top:
            return table
        if scores is not None:
            logits, places = scores, list(range(len(requests)))
        ids = _likeliest(logits[:, : self._usable], top)
        index = upload(array("i", places), self._device)
        logprobs = logits.gather(1, ids)[index] - table[:, 3:]
        return torch.cat([table, torch.stack([ids[index], logprobs], 2).flatten(1)], 1)


def _likeliest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Ids, from the largest logit down. The lower id wins a tie, which `topk` alone leaves open."""
    bits = logits.view(torch.int32)
    order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32
    return (order - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def _sampled(
    request: SampleRequest, numbers: list[float], routes: list[list[int]] | None
) -> SampledToken | None:
    token, logprob, rank = numbers[:3]
    if not math.isfinite(logprob):
        return None
    top = [(int(numbers[at]), numbers[at + 1]) for at in range(4, len(numbers), 2)[: request.top]]
    while top and top[-1][1] == -math.inf:
        top.pop()
    return SampledToken(int(token), logprob, int(rank), top, routes)
