"""The loop guard, on loops and on text that only looks like one."""

import random
import zlib

import pytest
from support import ids, run
from support.scripted_model import ScriptedModel, save_model

from tokenmill import SamplingParams
from tokenmill.sampling.loops import LoopFinder

FRUIT = ["apple", "pear", "plum", "fig", "lime", "mango", "peach", "grape", "melon", "cherry"]
CHORES = ["Wash", "Peel", "Slice", "Weigh", "Chill", "Taste", "Label", "Pack"]


def innocent_texts(seed):
    """One of each kind. The seed chooses its wording."""
    rng, count = random.Random(seed), 40

    def lines(*forms):
        form, made, total = forms[seed % len(forms)], [], 1
        pairs = rng.sample([(chore, fruit) for chore in CHORES for fruit in FRUIT], count)
        for i, (chore, fruit) in enumerate(pairs, 1):
            n, before, total = rng.randint(2, 250), total, total + i
            made.append(form.format(i=i, n=n, a=before, b=total, chore=chore, fruit=fruit))
        return "".join(made)

    return [
        "| No | A | B |\n|---|---|---|\n"
        + lines(
            "| {i} | {n} | {b} |\n",
            "| {i} | in stock | ships within a week or two |\n",
            "| {fruit} | yes | no |\n",
            "| 0 | 0 | 0 |\n",
        ),
        lines(
            "192.168.1.{i}\n",
            "- 10.0.{n}.{i}\n",
            "allow traffic from 10.0.0.{i} to any port\n",
            '"172.16.0.{i}", ',
        ),
        lines("{i}. {chore} the {fruit} with great care.\n", "{i}. Item {i}\n", "{i}) {fruit}\n"),
        lines(
            "Step {i}: add {i} to {a}, which gives {b}.\n",
            "{a} + {i} = {b}\n",
            "Now we take the total of {a} and add {i} to get {b}. ",
        ),
        lines(
            "## Chapter {i}\n\n",
            "## Week {i}\n### Goals\n### Notes\n\n",
            "### What to do next\n\n{chore} the {fruit}.\n\n",
        ),
        lines(
            "Now I will read the next file.\n"
            '{{"name": "read", "arguments": {{"path": "src/{fruit}/{chore}.py"}}}}\n',
            "Reading src/part_{i}.py\n",
            "Let me open {fruit}_{chore}.md and see what it says.\n",
        ),
    ]


def finds_a_loop(llm, text):
    chat_format = llm._service._chat_format
    return any(map(LoopFinder(chat_format.kind).push, chat_format.tokenizer.encode(text)))


def test_none_of_60_innocent_texts_is_a_loop(smol):
    texts = [text for seed in range(10) for text in innocent_texts(seed)]
    assert len(texts) == 60
    assert [text[:80] for text in texts if finds_a_loop(smol, text)] == []


@pytest.mark.parametrize(
    "text",
    [
        "Well. " + "I am so sorry about that. " * 20,
        "".join(f"{i}. Check the result once more.\n" for i in range(5, 25)),
        "".join(f"In {year}, he moved to Paris. " for year in range(1990, 2010)),
        "| 0 | 0 |\n" * 100,
        "我不知道。" * 40,
    ],
    ids=["exact", "numbered", "years", "data", "chinese"],
)
def test_a_loop_is_found(smol, text):
    assert finds_a_loop(smol, text)


SORRY = " I am so sorry about that."


@pytest.fixture(scope="module", params=[False, True], ids=["in-step", "ahead"])
def scripted(request, tmp_path_factory):
    return ScriptedModel(
        save_model(tmp_path_factory.mktemp("model")), request.param, loop_guard="retry"
    )


def test_stop_says_why(scripted):
    output = scripted.chat("Oh." + SORRY * 50, {"loop_guard": "stop"})
    assert (output.finish_reason, output.finish_detail) == ("stop", "loop")
    assert ("Oh." + SORRY * 15).startswith(output.text)


def test_retry_goes_back_to_a_sentence_and_bans_its_first_token(scripted):
    def script(said):
        return ("Oh." + SORRY * 50)[len(said) :] if "  " not in said + " " or not said else ""

    output = scripted.chat(script, {"structured_outputs": {"regex": "[A-Za-z. ]+"}})
    assert (output.text.strip(), output.finish_detail) == ("Oh." + SORRY, None)


def test_a_loop_that_is_noticed_on_a_forced_token(scripted):
    item = " I said that the item is ready to be shipped at once."
    steps = {}
    for guard in "stop", "retry":
        scripted.chat(
            item * 50, {"structured_outputs": {"regex": f"({item})+"}, "loop_guard": guard}
        )
        steps[guard] = scripted.result.metrics.steps
    assert steps["retry"] > 3 * steps["stop"]


def test_retries_are_bounded(scripted):
    output = scripted.chat("", {"allowed_token_ids": scripted.llm._service.tokenizer.encode(" no")})
    assert (output.finish_detail, len(output.token_ids)) == ("loop", 81)


def test_same_bits_with_retries(engine, tiny):
    """A bias on one letter makes a loop, which a ban breaks only for a while."""
    [letter] = engine(tiny)._service.tokenizer.encode("A")
    params = SamplingParams(
        loop_guard="retry", logit_bias={letter: 11}, max_tokens=420, seed=0, logprobs=1, n=2
    )
    prompts = [{"prompt_token_ids": ids(count)} for count in (1, 30)]
    plain = engine(tiny, enable_prefix_caching=False, speculative="off")
    alone = [plain.generate(prompt, params, use_tqdm=False)[0] for prompt in prompts]
    batched = engine(tiny, kv_cache_tokens=512).generate(prompts, params, use_tqdm=False)
    assert [result.outputs for result in batched] == [result.outputs for result in alone]
    made = alone[1].outputs[0]
    assert alone[1].metrics.steps > len(made.token_ids) + 70
    scored = run(plain, ids(30) + made.token_ids, max_tokens=0, prompt_logprobs=1)
    assert scored.prompt_logprobs[30:] == made.logprobs


TOPICS = [*FRUIT, "river", "piano", "castle", "engine", "winter", "doctor", "garden", "ocean"]
TOPICS += ["bridge", "rabbit", "library", "volcano", "teacher", "market", "violin", "desert"]
OPENINGS = [
    "The {} is",
    "Once there was a {} that",
    "Facts about the {}:\n1.",
    "I think my {}",
    "Dear {},",
    "Why does a {}",
]


@pytest.mark.slow
def test_real_loops(smol):
    """A reply has looped if it runs to the limit, and its last 600 characters hardly add to it."""

    def generate(prompts, guard):
        params = SamplingParams(temperature=0, max_tokens=512, loop_guard=guard)
        return [result.outputs[0] for result in smol.generate(prompts, params, use_tqdm=False)]

    def looped(output):
        text = output.text.encode().translate(None, b"0123456789")
        added = len(zlib.compress(text)) - len(zlib.compress(text[:-600]))
        return output.finish_reason == "length" and added < 20

    prompts = [opening.format(topic) for topic in TOPICS for opening in OPENINGS]
    prompts = [p for p, out in zip(prompts, generate(prompts, "off"), strict=True) if looped(out)][
        :50
    ]
    assert len(prompts) == 50
    caught = sum(output.finish_detail == "loop" for output in generate(prompts, "stop"))
    escaped = sum(o.finish_detail != "loop" and not looped(o) for o in generate(prompts, "retry"))
    print(f"of 50 loops, stop catches {caught} and retry escapes {escaped}")
    assert caught >= 45
    assert escaped >= 25
