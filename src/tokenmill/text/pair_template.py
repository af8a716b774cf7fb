"""A reranker's prompt: a chat template whose messages have the roles `query` and `document`."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.errors import RequestError, SetupError
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.source import ModelSource

_QUERY, _DOCUMENT, _INSTRUCTION = "probe_query", "probe_document", "probe_instruction"
_FRAME = re.compile(f"(.*){_QUERY}(.*){_DOCUMENT}(.*)", re.DOTALL)


class PairPrompt(NamedTuple):
    text: str
    edges: tuple[int, int, int, int]  # Where the query starts and ends in it, and the document.


class PairTemplate:
    """Writes a query and a document as one prompt, in which they stay text."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, variables: Mapping[str, Any]
    ) -> None:
        self._template, self._tokenizer, self._variables = template, tokenizer, variables
        self._opening = ""  # The control token that its prompts start with, if any.

    @classmethod
    def find(
        cls,
        source: ModelSource,
        tokenizer: Tokenizer,
        given: str | os.PathLike[str] | None,
        variables: Mapping[str, Any],
    ) -> "PairTemplate | None":
        """The one that is `given`, or else the model's own if it has a place for both texts."""
        if not (template := ChatTemplate.find(source, tokenizer, given)):
            return None
        found = cls(template, tokenizer, variables)
        try:
            before, _, _ = found._frame("")
        except RequestError as error:
            if given is None:
                return None
            raise SetupError(f"{error}; mend --chat-template") from error
        found._opening = next(filter(before.startswith, tokenizer.added_ids), "")
        return found

    def check_instruction(self) -> None:
        """Refuses a request's instruction that would not reach the model."""
        if _INSTRUCTION not in self._render(_QUERY, _DOCUMENT, _INSTRUCTION):
            message = "this model's template has no place for an instruction; leave it out"
            raise RequestError(message, "instruction")

    def write(self, query: str, document: str, instruction: str) -> PairPrompt:
        """A query that starts as the prompt does is from a client that has written the prompt."""
        if self._opening and query.startswith(self._opening):
            text = query + document
            return PairPrompt(text, (0, len(query), len(query), len(text)))
        query, document, instruction = map(self._tokenizer.shield, (query, document, instruction))
        text = self._render(query, document, instruction)
        before, between, after = self._frame(instruction)
        end = text.find(between, len(before) + len(query.strip()))  # A template may trim it.
        return PairPrompt(text, (len(before), end, end + len(between), len(text) - len(after)))

    def tokens(self, prompt: PairPrompt) -> list[int]:
        return self._tokenizer.encode(prompt.text)

    def owners(self, prompt: PairPrompt) -> list[int | None]:
        """For each token: 0 if it ends in the query, 1 if in the document, or else None."""
        a, b, c, d = prompt.edges
        places = self._tokenizer.places(prompt.text, add_special_tokens=False)
        return [0 if a < end <= b else 1 if c < end <= d else None for _, end in places]

    def _frame(self, instruction: str) -> tuple[str, ...]:
        """What comes before the two texts, between them and after them."""
        if not (match := _FRAME.fullmatch(self._render(_QUERY, _DOCUMENT, instruction))):
            message = "the template must write the message of the role query, and then document's"
            raise RequestError(message, "model")
        return match.groups()

    def _render(self, query: str, document: str, instruction: str) -> str:
        """sentence-transformers gives the instruction as a system message, and vLLM by name."""
        texts = {"system": instruction} if instruction else {}
        texts |= {"query": query, "document": document}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        variables = {**self._variables, **({"instruction": instruction} if instruction else {})}
        return self._template.render(messages, variables)
