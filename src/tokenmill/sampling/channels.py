"""Steers a reply in Harmony, where each header is held to the messages that may come next."""

from tokenmill.sampling.constraints import Constraints
from tokenmill.sampling.grammar_matcher import GrammarMatcher
from tokenmill.text import harmony
from tokenmill.text.splitter import Phase


class ChannelConstraints(Constraints):
    def banned(self) -> list[int]:
        if self._phase is Phase.START:
            return super().banned()
        may_end = () if self.constraint else self._profile.encode(harmony.END)
        return [*super().banned(), *self._profile.marker_ids.difference(may_end)]

    def _begin(self) -> None:
        self._enter(self._phase)

    def _enter(self, was: Phase) -> bool:
        constraint_spec, tokens = self._guide, self._tokens
        if self._phase is Phase.CALLS:  # The call's grammar began with its header.
            return True
        if tokens:
            self._new_section()
        self._answer_due = self._phase is Phase.ANSWER and bool(tokens)
        if self._phase is Phase.ANSWER:
            if answers := [
                grammar
                for grammar in constraint_spec.answers
                if grammar is not constraint_spec.calls
            ]:
                self._constrain(*answers)
        elif self._phase is Phase.START and (constraint_spec.headers or constraint_spec.calls):
            if tokens:
                self._script += self._profile.encode(harmony.ROLE)
                self._unchecked = len(self._script)
            headers = (
                constraint_spec.headers,
                constraint_spec.calls,
                None if tokens else constraint_spec.opener,
            )
            # Of these, only a call's grammar lasts until its end token.
            end = self._profile.tokenizer.added_ids[harmony.CALL]
            self.constraint = GrammarMatcher(filter(None, headers), end)
        return True
