"""/v1/chat/completions."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.outputs import CompletionOutput, RequestOutput, ToolCall
from tokenmill.protocols.fields import Body, Generation, GenerationBody, Json
from tokenmill.protocols.writer import ChoicesWriter
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import Toolbox


class TemplateFields(Body):
    """The fields of a request that go to the chat template."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[Json] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json = {}
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    def chat(self, messages: list[Json]) -> Chat:
        return Chat(
            messages,
            self.add_generation_prompt,
            self.continue_final_message,
            self.documents,
            self.chat_template_kwargs,
            Toolbox.read(self.tools, self.tool_choice, self.parallel_tool_calls),
            self.reasoning_effort,
            self.chat_template,
        )


class ChatBody(GenerationBody, TemplateFields):
    messages: list[Json]
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    add_special_tokens: bool = False

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        if self.echo:
            raise RequestError("echo is not supported in chat; use /v1/completions", "echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        prompt = Prompt(self.chat(self.messages), self.add_special_tokens, self.cache_salt)
        return self._generation([prompt], defaults, logprobs=logprobs)


class ChatWriter(ChoicesWriter[ChatBody]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._calls_begun: set[str] = set()

    def choices(
        self, index: int, output: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Iterator[Json]:
        fields = self.scored(choice, self.body.top_logprobs)
        if choice.finish_detail == "tool_calls":
            fields["finish_reason"] = "tool_calls"
        parts: Json = {}
        if choice.reasoning and self.body.include_reasoning:
            parts["reasoning"] = parts["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            parts["tool_calls"] = list(map(self._call, choice.tool_calls))
        if not self.body.stream:
            content = choice.text or (None if choice.tool_calls else "")
            yield fields | {"message": {"role": "assistant", "content": content} | parts}
            return
        if first:
            yield {"delta": {"role": "assistant", "content": ""}}
        if choice.text or not parts:
            parts["content"] = choice.text
        yield fields | {"delta": parts}

    def _call(self, call: ToolCall) -> Json:
        place = {"index": call.index} if self.body.stream else {}
        if call.id in self._calls_begun:
            return place | {"function": {"arguments": call.arguments}}
        self._calls_begun.add(call.id)
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}
