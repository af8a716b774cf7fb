"""Drafts that the text goes on as it did when it last ended this way.

Tokens are kept as the characters of a string, whose searches are quick and need no index.
"""

import collections
from dataclasses import dataclass

from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.drafter import Draft, DraftToken

_LONGEST_MATCH = 32
_RECENT_TOKENS = 32_768  # Of outputs, for each salt.
_RECENT_SALTS = 256
_END = chr(0x10FFFF)  # Of one output.
# Matches whose lengths have as many bits share a grade.
_PRIORS = (0.0, 0.2, 0.4, 0.65, 0.85, 0.92, 0.96)


@dataclass(slots=True)
class _Texts:
    prediction: str
    prompt_length: int
    own: str = ""


class NgramDrafter:
    """Drafts from the prompt, a prediction, and recent outputs that have the same root key."""

    def __init__(self) -> None:
        self._texts: dict[Sequence, _Texts] = {}
        self._recent: collections.OrderedDict[bytes | None, str] = collections.OrderedDict()

    def observe(self, computed: dict[Sequence, range]) -> None:
        pass

    def propose(self, drafts: list[Draft]) -> list[list[DraftToken]]:
        return list(map(self._propose, drafts))

    def forget(self, sequence: Sequence) -> None:
        texts, root = self._texts.pop(sequence, None), sequence.root
        if texts and root:
            output = _spell([id for id in sequence.tokens[texts.prompt_length :] if id >= 0])
            self._recent[root] = (self._recent.pop(root, "") + output + _END)[-_RECENT_TOKENS:]
            if len(self._recent) > _RECENT_SALTS:
                self._recent.popitem(last=False)

    def _propose(self, draft: Draft) -> list[DraftToken]:
        sequence, request = draft.sequence, draft.request
        if not (texts := self._texts.get(sequence)):
            texts = self._texts[sequence] = _Texts(_spell(request.prediction), len(request.prompt))
        texts.own += _spell(sequence.tokens[len(texts.own) :])
        own = texts.own + _spell(draft.tokens)

        length, source, following = 0, 0, ""
        for kind, text in enumerate((texts.prediction, own, self._recent.get(sequence.root, ""))):
            end = len(text) - 1  # A longer match ends no later than the last shorter one.
            while length < min(len(own), _LONGEST_MATCH):
                if (at := text.rfind(own[-length - 1 :], 0, end)) < 0:
                    break
                length, end = length + 1, at + length + 1
                source, following = kind, text[end : end + draft.room - len(draft.proposed)]
        proposed = []
        for matched, character in enumerate(following.partition(_END)[0], length):
            bits = min(matched, _LONGEST_MATCH).bit_length()
            proposed.append(DraftToken(ord(character), (source, bits), _PRIORS[bits]))
        return proposed


def _spell(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
