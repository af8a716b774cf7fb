"""Constrains a reply in Harmony, the format of gpt-oss."""

from tokenmill.sampling.constraints import Constraints
from tokenmill.sampling.grammar_matcher import GrammarMatcher
from tokenmill.text import harmony
from tokenmill.text.splitter import Phase


class ChannelConstraints(Constraints):
    """`Constraints` for Harmony, where a header may open only the messages allowed next."""

    def banned(self) -> list[int]:
        if self._phase is Phase.START:
            return super().banned()
        may_end = () if self.constraint else self._chat_format.encode(harmony.END)
        return [*super().banned(), *self._chat_format.marker_ids.difference(may_end)]

    def _begin(self) -> None:
        self._enter(self._phase)

    def _enter(self, was: Phase) -> bool:
        spec, tokens = self._spec, self._tokens
        if self._phase is Phase.CALLS:  # The call's grammar began with its header.
            return True
        if tokens:
            self._new_section()
        self._answer_due = self._phase is Phase.ANSWER and bool(tokens)
        if self._phase is Phase.ANSWER:
            if answers := [grammar for grammar in spec.answers if grammar is not spec.calls]:
                self._start_grammar(*answers)
        elif self._phase is Phase.START and (spec.headers or spec.calls):
            if tokens:
                self._queued += self._chat_format.encode(harmony.ROLE)
                self._unchecked = len(self._queued)
            headers = spec.headers, spec.calls, None if tokens else spec.opener
            # Of these, only a call's grammar lasts until its end token.
            end = self._chat_format.tokenizer.added_ids[harmony.CALL]
            self.constraint = GrammarMatcher(filter(None, headers), end)
        return True
