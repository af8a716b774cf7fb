"""/tokenize and /detokenize, in vLLM's shapes."""

from pydantic import StrictInt

from tokenmill.errors import RequestError
from tokenmill.protocols.chat import TemplateFields
from tokenmill.protocols.fields import Body, Json
from tokenmill.text.prompt import Prompt


class TokenizeBody(TemplateFields):
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def as_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None:
            return Prompt(self.prompt, self.add_special_tokens is not False)
        if self.messages is not None and self.prompt is None:
            return Prompt(self.chat(self.messages), bool(self.add_special_tokens))
        raise RequestError("give either prompt or messages", "prompt")


class DetokenizeBody(Body):
    tokens: list[StrictInt]
