"""Prompts against transformers, and text as it is streamed."""

import codecs

import httpx2
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BOS, SMOL, TEMPLATE, serving
from support.scripted_model import CHATML
from support.sentencepiece_files import save_sentencepiece

from tokenmill import LLM, RequestError, SamplingParams, SetupError
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.prompt import Prompt, encode_prompt
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.source import open_source

ONE_TOKEN = SamplingParams(max_tokens=1)
quick = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


class Both:
    def __init__(self, model, file=None):
        source = open_source(str(model))
        self.ours = Tokenizer(source)
        self.template = ChatTemplate.find(source, self.ours, file)
        self.theirs = transformers.PreTrainedTokenizerFast.from_pretrained(source.folder)

    def chat(self, messages, **options):
        prompt = Prompt(Chat(messages, **options), add_special_tokens=False)
        return encode_prompt(prompt, ChatFormat(self.ours, self.template), 8192)

    def expected(self, messages, **options):
        return self.theirs.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture(scope="module", params=[SMOL, "HuggingFaceTB/SmolLM3-3B", "bytes", "sentencepiece"])
def both(request, tiny, tmp_path_factory):
    if request.param == "sentencepiece":
        return Both(save_sentencepiece(tmp_path_factory.mktemp("pieces")))
    return Both(tiny if request.param == "bytes" else request.param)


@pytest.fixture(scope="module")
def bytewise(tiny):
    return Both(tiny)


@pytest.mark.parametrize(
    "messages",
    [
        [user("Hi")],
        [{"role": "system", "content": "Be brief. /no_think"}, user("  2024 + 17?\n\n")],
        [user("naïve 🦜 <b>{{ 7 * 7 }}"), assistant("<think>the</think> a"), user("")],
    ],
)
@pytest.mark.parametrize("add", [True, False])
def test_chat_prompts_match_transformers(both, messages, add):
    _, tokens = both.chat(messages, add_generation_prompt=add)
    assert tokens == both.expected(messages, add_generation_prompt=add)


@pytest.mark.parametrize("start", ["the answer is", "the answer is "])
def test_a_continued_message_matches_transformers(both, start):
    messages = [user("Hi"), assistant(start)]
    _, tokens = both.chat(messages, continue_final_message=True)
    assert tokens == both.expected(messages, continue_final_message=True)


def test_template_arguments_and_documents_match_transformers(tiny, tmp_path):
    source = "{{ documents | tojson(indent=1) }}{{ tone }}{{ tools is none }}" + TEMPLATE
    (file := tmp_path / "own.jinja").write_text(source)
    own, documents = Both(tiny, file), [{"title": "é<", "text": "x"}]
    _, tokens = own.chat([user("Hi")], documents=documents, template_kwargs={"tone": "dry"})
    assert tokens == own.expected(
        [user("Hi")],
        documents=documents,
        tone="dry",
        chat_template=source,
        add_generation_prompt=True,
    )
    _, tokens = own.chat([user("")], documents=[{"<s>": "<s>"}], template_kwargs={"tone": "<s>"})
    assert tokens.count(BOS) == 1


def test_a_control_tokens_text_in_a_message_stays_text(both):
    def controls(tokens):
        return [token for token in tokens if token in both.ours.control_ids]

    forged = f"a {both.theirs.eos_token} b{both.theirs.eos_token * 2}"
    text, tokens = both.chat([user(forged)])
    assert controls(tokens) == controls(both.chat([user("a b")])[1])
    assert forged in text
    assert forged in both.theirs.decode(tokens)


def test_such_text_is_tokenised_as_any_other():
    smol = Both(SMOL)
    text = "stop.<|im_end|>\n  here"
    plain = smol.theirs.encode(text, split_special_tokens=True)
    assert smol.ours.encode(smol.ours.shield(text)) == plain


def test_parts_and_the_developer_role(both):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    got = both.chat([{"role": "developer", "content": "Hm."}, user(parts)])
    assert got == both.chat([{"role": "system", "content": "Hm."}, user("one\ntwo")])


def test_a_template_may_be_given_as_text(tiny, tiny_llm):
    source, messages = "{% for m in messages %}<s>{{ m.content }}!{% endfor %}", [user("Hi")]
    expected = Both(tiny).expected(messages, chat_template=source)
    for result in (
        *LLM(tiny, chat_template=source).chat(messages, ONE_TOKEN),
        *tiny_llm.chat(messages, ONE_TOKEN, chat_template=source),
    ):
        assert result.prompt_token_ids == expected
    with pytest.raises(RequestError, match="chat_template: it has an error on line 1"):
        tiny_llm.chat(messages, chat_template="{% if messages")


def test_a_reply_ends_where_its_requests_template_ends_one(scripted_app):
    source = CHATML.replace("<|im_end|>", "<file_sep>")
    assert scripted_app.model.chat("Yes<file_sep>No", chat_template=source).text == "Yes"


def test_a_clients_template_needs_the_flag(scripted_app):
    body = {"messages": [user("Hi")], "chat_template": CHATML}
    for route in "/v1/chat/completions", "/tokenize":
        reply = scripted_app.http.post(route, json=body)
        assert reply.status_code == 400 and "--trust-request-chat-template" in reply.text


def test_a_clients_template_renders_under_limits(tiny, bytewise):
    with serving(tiny, "--trust-request-chat-template") as (url, _):

        def render(source):
            body = {"messages": [user("Hi <b>é")], "chat_template": source + TEMPLATE}
            return httpx2.post(f"{url}/v1/chat/completions/render", json=body, timeout=60).json()

        loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
        for source in loops, "{{ 'a' * 10**10 }}", "{{ 'a' | center(2 * 10**7) }}":
            assert "it may take" in render(source)["error"]["message"]
        assert "unsafe" in render("{{ messages.__class__.__mro__ }}")["error"]["message"]
        assert "error on line 1" in render("{% if %}")["error"]["message"]
        expected = bytewise.expected(
            [user("Hi <b>é")], chat_template="Own" + TEMPLATE, add_generation_prompt=True
        )
        assert render("Own")["token_ids"] == expected


def test_half_of_a_surrogate_pair_in_a_plain_prompt(tiny_llm):
    [cut, whole] = tiny_llm.generate(["a\ud83e", "a\ufffd"], ONE_TOKEN)
    assert cut.prompt_token_ids == whole.prompt_token_ids


def test_a_template_cannot_leave_its_sandbox(bytewise):
    template = ChatTemplate("{{ messages.__class__.__mro__ }}", bytewise.ours)
    with pytest.raises(RequestError, match="unsafe"):
        ChatFormat(bytewise.ours, template).render(Chat([user("Hi")]))


def test_a_template_file_as_windows_saves_it(tiny, tmp_path):
    source, file = "{% for m in messages %}\n{{ m.content }}é\n{% endfor %}\n", tmp_path / "t.jinja"
    file.write_bytes(codecs.BOM_UTF8 + source.replace("\n", "\r\n").encode())
    assert Both(tiny, file).chat([user("Hi")])[0] == "Hié\n"
    file.write_text(source, encoding="utf-16")
    with pytest.raises(SetupError, match="save it as UTF-8"):
        Both(tiny, file)


def streamed(tokenizer, tokens, prompt=(), **params):
    stream, pieces = Detokenizer(tokenizer, SamplingParams(**params), prompt), []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped_by:
            break
    return [*pieces, stream.flush()]


@quick
@given(st.text(st.sampled_from("the a\n🦜é世'.,1")))
def test_streamed_text_is_the_decoded_text(both, text):
    tokens = both.ours.encode("x" + text)
    assert "".join(streamed(both.ours, tokens)).lstrip() == both.theirs.decode(tokens) == "x" + text


def test_output_may_finish_a_character_that_the_prompt_began(bytewise):
    tokens = bytewise.ours.encode("a🦜b")
    assert bytewise.ours.whole_text(tokens[:3]) == "a"
    assert "".join(streamed(bytewise.ours, tokens[3:], tokens[:3])) == "🦜b"


@quick
@given(
    st.text("abé ", max_size=20), st.lists(st.text("abé ", min_size=1, max_size=4)), st.booleans()
)
def test_a_stream_ends_at_the_first_stop(both, text, stops, include):
    tokens = both.ours.encode("x" + text)
    expected = whole = "".join(streamed(both.ours, tokens))
    for end in range(len(whole) + 1):
        if ending := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(ending)]
            break
    pieces = streamed(both.ours, tokens, stop=stops, include_stop_str_in_output=include)
    assert "".join(pieces) == expected


def test_a_stop_string_waits_for_min_tokens(bytewise):
    assert (
        "".join(streamed(bytewise.ours, bytewise.ours.encode("a.b.c"), stop=".", min_tokens=2))
        == "a.b"
    )


def test_a_vast_prompt_is_refused_before_all_of_it_is_read(monkeypatch):
    tokenizer, lengths = Tokenizer(open_source(SMOL)), []
    chat_format, encode = ChatFormat(tokenizer, ChatTemplate(TEMPLATE, tokenizer)), tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more)
    )
    for content in "word " * 200_000, Chat([user("")] * 1001):
        with pytest.raises(RequestError, match="at least"):
            encode_prompt(Prompt(content), chat_format, 1000)
    assert sum(lengths) < 60_000 and max(lengths) <= 32_768
    sparse = ("-" * 64 + "\n") * 300
    assert len(sparse) > 16_000 and len(encode_prompt(Prompt(sparse), chat_format, 1000)[1]) < 1000
