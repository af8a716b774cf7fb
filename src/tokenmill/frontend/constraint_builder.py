"""Works out a request's constraints, and compiles its grammars, before the engine sees it."""

import functools
import json
from dataclasses import replace

from tokenmill.errors import RequestError
from tokenmill.options import Options
from tokenmill.params import SamplingParams, StructuredOutputsParams
from tokenmill.sampling.call_grammar import call_source
from tokenmill.sampling.constraints import ConstraintSpec
from tokenmill.sampling.finish import Limits
from tokenmill.sampling.grammar import Compiler, answer_source
from tokenmill.sampling.grammar_matcher import Grammar
from tokenmill.sampling.lark import literal
from tokenmill.text import harmony, markup
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.formats import TOOL_RESPONSE, AnswerFormat, ReasoningFormat
from tokenmill.text.prompt import Prompt
from tokenmill.text.splitter import ReplyFormat
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

# Thinking budgets, for a template that has no use of its own for `reasoning_effort`.
_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}
_TAIL_TOKENS = 64  # Of a prompt: enough to spell an empty thought.


class ConstraintBuilder:
    """Decides how one model's replies are parsed, and which tokens they may have."""

    def __init__(self, chat_format: ChatFormat, limits: Limits, options: Options) -> None:
        self._chat_format, self._options, self._ends = chat_format, options, limits.end_tokens
        self._has_source = bool(limits.source)
        if chat_format.harmony:  # Some checkpoints leave out a call's end, or list a message's.
            ids, ends = chat_format.tokenizer.added_ids, self._ends - chat_format.marker_ids
            self._ends = ends | {ids[harmony.CALL], ids[harmony.RETURN]}
        elif chat_format.reasoning:  # They may list the end of any message, a thought's too.
            inner = chat_format.marker_ids.intersection(
                chat_format.encode(chat_format.reasoning.close)
            )
            self._ends = self._ends - inner or self._ends
        self._hard_stop_ids = frozenset(
            id for id in chat_format.hard_stop_ids if id < limits.vocabulary
        )
        self._compiler = Compiler(chat_format, limits.vocabulary, self._ends)
        # After a call a template may write an end token, and even the start of the result.
        end_texts = map(chat_format.tokenizer.token_text, sorted(self._ends | self._hard_stop_ids))
        close = functools.reduce(markup.before, end_texts, chat_format.calls.close)
        self._call_format = replace(chat_format.calls, close=close)
        own = chat_format.tokenizer.named_id("eos_token")
        self._end_token = own if own in self._ends else min(self._ends, default=None)

    def plan(
        self, prompt: Prompt, tokens: list[int], params: SamplingParams
    ) -> tuple[ReplyFormat | None, ConstraintSpec | None]:
        """How to parse the reply, and its constraints. A plain prompt has none by default."""
        chat_format, chat = self._chat_format, prompt.chat
        toolbox = chat.toolbox if chat else Toolbox()
        if params.use_beam_search and toolbox.declared:
            raise RequestError("tools cannot be used in a beam search; leave them out", "tools")
        answer = None
        if isinstance(wanted := params.structured_outputs, StructuredOutputsParams):
            if (
                self._has_source
                and wanted.choice
                and chat_format.tokenizer.adds_space_after(tokens)
            ):
                # As the model spells them. The output drops the space.
                wanted = replace(wanted, choice=[f" {one}" for one in wanted.choice])
            answer = self._answer(wanted, prompt.grammar_field)
        calls = self._calls(toolbox) if toolbox.callable else None
        if params.allowed_token_ids and (answer or calls):
            raise RequestError(
                "allowed_token_ids cannot be used with tools or a grammar", "allowed_token_ids"
            )
        answers: tuple[Grammar | None, ...] = ()  # If there are any, the reply must follow one.
        if toolbox.required:
            answers = (calls,)
        elif answer:
            answers = answer, calls

        budget = self._budget(chat, params)
        if params.use_beam_search and budget:
            message = "reasoning_effort sets a budget, which a beam search cannot keep"
            raise RequestError(message, "reasoning_effort")
        reasoning, thinking = self._reasoning(chat, tokens)
        if answer and chat and chat.continue_final_message and chat.last_text() and not thinking:
            message = f"{prompt.grammar_field} cannot go on from an answer that has begun"
            raise RequestError(message, prompt.grammar_field)
        if answers and not thinking and (not chat or (budget == 0 and not chat_format.harmony)):
            reasoning = None
        guarded = bool(chat) and not params.ignore_eos and not params.use_beam_search
        stops = chat_format.hard_stops
        if self._options.stop_at_tool_response:
            stops += (TOOL_RESPONSE,)
        answering = chat_format.harmony and not thinking and self._in_answer(chat, tokens, toolbox)
        framing = self._answer_format(chat, tokens, reasoning, thinking)
        reply = ReplyFormat(
            reasoning,
            thinking,
            calls=chat_format.calls if calls else None,
            tools=toolbox.callable,
            hard_stops=stops if guarded and not answer else (),
            constrained=bool(answers),
            plain=not chat,
            marker_ids=chat_format.marker_ids,
            answering=answering,
            any_name=toolbox.any_name,
            answer=framing,
            controls=chat_format.controls,
        )
        guard = params.loop_guard or self._options.loop_guard
        has_budget = reasoning and budget is not None
        if not (chat or answers or has_budget or guard in ("stop", "retry")):
            return (reply if reasoning else None), None
        opener = headers = None
        if framing.header and (chat or answers) and not params.use_beam_search:
            if reasoning and budget != 0 and not params.allowed_token_ids:
                opener = self._one_of(reasoning.open)
            if not toolbox.required:
                headers = self._one_of(*framing.headers[: 2 if calls and not answer else 1])
        elif answers and reasoning and not thinking:
            opener = self._one_of(reasoning.open)
        return reply, ConstraintSpec(
            chat_format,
            reply,
            end_tokens=self._ends | self._hard_stop_ids if chat else self._ends,
            end_token=self._end_token,
            answers=tuple(filter(None, answers)),
            opener=opener,
            calls=calls,
            no_calls=bool(toolbox.declared) and not calls,
            thinking_budget=budget,
            loop_guard=guard or "reasoning",
            headers=headers,
        )

    def _one_of(self, *texts: str) -> Grammar:
        source = f"start: {' | '.join(map(literal, texts))}"
        return self._compiler.compile(source, lambda _: source, "messages")

    def _answer_format(
        self,
        chat: Chat | None,
        tokens: list[int],
        reasoning: ReasoningFormat | None,
        thinking: bool,
    ) -> AnswerFormat:
        """The answer's markup, without a header that the prompt has passed or never comes to."""
        format = self._chat_format.answer
        if self._chat_format.harmony or not chat:
            return format if self._chat_format.harmony and reasoning else AnswerFormat()
        if thinking or (chat.opens_reply and not self._tail(tokens).endswith(format.header)):
            return format
        return AnswerFormat(ends=format.ends)

    def _tail(self, tokens: list[int]) -> str:
        return self._chat_format.tokenizer.whole_text(tokens[-_TAIL_TOKENS:])

    def _in_answer(self, chat: Chat | None, tokens: list[int], toolbox: Toolbox) -> bool:
        """Whether a prompt in Harmony ends past the answer's header, and not before a header."""
        tail = self._tail(tokens)
        if not chat or (tail.endswith(harmony.ROLE) and not chat.continue_final_message):
            return False
        if not (chat.continue_final_message or tail.endswith(harmony.BODY)):
            message = "this model's prompt must open the reply; set add_generation_prompt to true"
            raise RequestError(message, "add_generation_prompt")
        if toolbox.required:
            message = "tool_choice cannot force a call once this model's answer has begun"
            raise RequestError(message, "tool_choice")
        return True

    def _calls(self, toolbox: Toolbox) -> Grammar:
        write = functools.partial(call_source, self._call_format, toolbox)
        strict = all(tool.strict for tool in toolbox.callable)
        return self._compiler.compile(toolbox, write, "tools", strict=strict)

    def _answer(self, wanted: StructuredOutputsParams, field: str) -> Grammar:
        write = functools.partial(answer_source, wanted, field)
        return self._compiler.compile(
            json.dumps(vars(wanted)), write, field, strict=bool(wanted.strict)
        )

    def _budget(self, chat: Chat | None, params: SamplingParams) -> int | None:
        template = self._chat_format.template
        if chat and chat.variables().get("enable_thinking") is False:
            return 0
        if params.thinking_token_budget not in (None, -1):
            return params.thinking_token_budget
        if chat and template and "reasoning_effort" not in template.source:
            return _EFFORT_BUDGETS.get(chat.reasoning_effort or "")
        return None

    def _reasoning(
        self, chat: Chat | None, tokens: list[int]
    ) -> tuple[ReasoningFormat | None, bool]:
        """The format, if reasoning is still to come, and whether the prompt has opened it."""
        if (format := self._chat_format.reasoning) is None:
            return None, False
        tail = self._tail(tokens).rstrip()
        if tail.endswith(format.open):
            return format, True
        if self._chat_format.harmony:  # Its answers have headers too, so any chat is read in it.
            return (format if chat or tail.endswith(harmony.ROLE) else None), False
        if chat and chat.continue_final_message and (begun := chat.last_text()):
            unclosed = begun.rfind(format.open) > begun.rfind(format.close)
            return (format, True) if unclosed else (None, False)
        closed = format.close + format.after_close.rstrip()
        if self._chat_format.answer.header:  # The user's message may end just as a thought does.
            closed = format.open + closed
        return (None if tail.endswith(closed) else format), False
