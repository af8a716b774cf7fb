"""Gives a saved reply to the engine as draft tokens, so that it is computed as a prompt is.

The engine still draws every token itself. A wrong draft costs time, and changes no verdict.
"""

import itertools
from collections.abc import Callable, Mapping

from tokenmill.backends.interface import Backend
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.planner import DraftPlanner
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.text.tokenizer import Tokenizer

Continuation = Callable[[list[int], int], list[int]]  # Up to so many tokens, after this output.

_STEP_ROWS = 60  # The most for which the native backend makes all logits in one read of the head.
_ANCHOR_BYTES = 1024, 64, 16, 6


class ReplyPlanner(DraftPlanner):
    """Fills each step with the saved reply. `continuations` go by request id and choice."""

    def __init__(
        self,
        continuations: Mapping[tuple[str, int], Continuation],
        target: Backend,
        cache: KVCacheManager,
        max_rows: int,
    ) -> None:
        super().__init__([], target, cache, min(max_rows, _STEP_ROWS))
        self._continuations = continuations

    def due(self) -> bool:
        return True

    def propose(self, states: dict[Sequence, RequestState]) -> dict[Sequence, list[int]]:
        drafts, left = {}, self._max_rows - sum(sequence.uncomputed for sequence in states)
        for sequence, state in states.items():
            choice = state.choices[sequence.order.choice]
            room = min(left, choice.sampling.tokens_left - 1, sequence.room(self._cache))
            if room > 0 and not choice.end:
                continuation = self._continuations[state.request.id, sequence.order.choice]
                draft = continuation(sequence.tokens[sequence.prompt_length :], room)
                if draft and sequence.reserve(len(draft), self._cache):
                    drafts[sequence], left = draft, left - len(draft)
        return drafts


def from_tokens(tokens: list[int]) -> Continuation:
    def continuation(output: list[int], most: int) -> list[int]:
        at = len(output)  # They can differ for a while, before a loop guard takes tokens back.
        is_aligned = output[-1:] == tokens[at - 1 : at]
        rest = tokens[at:-1]  # The last token is drawn, and never computed.
        return rest[:most] if is_aligned else []

    return continuation


def from_text(text: str, tokenizer: Tokenizer, vocabulary: int) -> Continuation:
    """The text lacks markers, and may split otherwise than it was drawn, so drafts realign."""
    tokens = tokenizer.spell(text.encode(errors="replace").decode())
    tokens = [token for token in tokens if token < vocabulary]
    pieces = list(map(tokenizer.token_bytes, tokens))
    whole = b"".join(pieces)
    token_at = dict(zip(itertools.accumulate(map(len, pieces)), itertools.count(1), strict=False))

    def continuation(output: list[int], most: int) -> list[int]:
        said = b"".join(map(tokenizer.token_bytes, output))
        for anchor in said, *(said[-size:] for size in _ANCHOR_BYTES):
            if (start := whole.find(anchor)) >= 0:
                return tokens[token_at.get(start + len(anchor), len(tokens)) :][:most]
        return []

    return continuation
