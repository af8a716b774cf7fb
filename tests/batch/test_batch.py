"""`tokenmill batch`."""

import json
import subprocess

import pytest
from anthropic.types import Message
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from support import COMMAND
from support.app_fixture import wait_for

from tokenmill import SetupError
from tokenmill.cli.batch import run_batch
from tokenmill.options import Options


def line(name, url="/v1/completions", **body):
    request = {"custom_id": name, "method": "POST", "url": url, "body": {"seed": 0} | body}
    return json.dumps(request, ensure_ascii=False)


GOOD = [
    line("a", prompt="été", max_tokens=5, model="another"),
    line(
        "b",
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Hi"}],
        max_tokens=5,
        stream=True,
    ),
    line("c", "/v1/responses", input="Hi", max_output_tokens=5),
]


@pytest.fixture
def batch(tiny, tmp_path):
    def run(data, results="out.jsonl", **options):
        (tmp_path / "in.jsonl").write_bytes(
            data if isinstance(data, bytes) else "\n".join(data).encode()
        )
        run_batch(Options(str(tiny), **options), tmp_path / "in.jsonl", tmp_path / results)
        return records(tmp_path / results)

    return run


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_replies_have_the_fingerprint(batch):
    bodies = [record["response"]["body"] for record in batch(GOOD[:2])]
    [fingerprint] = {body["system_fingerprint"] for body in bodies}
    assert fingerprint.startswith("fp_")


def answers(records):
    bodies = {r["custom_id"]: (r["id"], r["response"]["body"]) for r in records}
    return {
        name: (id, body.get("choices") or body["output"][0]["content"])
        for name, (id, body) in bodies.items()
    }


def test_each_route(batch):
    bodies = {record["custom_id"]: record["response"]["body"] for record in batch(GOOD)}
    for name, kind in zip("abc", (Completion, ChatCompletion, Response), strict=True):
        kind.model_validate(bodies[name])
    asked = line("m", "/v1/messages", messages=[{"role": "user", "content": "Hi"}], max_tokens=5)
    Message.model_validate(batch([asked], "messages.jsonl")[0]["response"]["body"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_as_people_save_it(batch, encoding):
    saved = ("\r\n \r\n".join(GOOD) + "\r\n\r\n").encode(encoding)
    assert answers(batch(saved, "saved.jsonl")) == answers(batch(GOOD))


@pytest.mark.parametrize(
    "save",
    [
        json.dumps,
        lambda each: json.dumps(each, indent=2),
        lambda each: "[\r\n" + "".join(f"{json.dumps(one)},\r\n" for one in each) + "]",
        lambda each: "\n".join(json.dumps(one, indent=2) for one in each),
        lambda each: "\n".join(json.dumps(one | {"method": "post"}) for one in each),
        lambda each: "\n".join(json.dumps(one | {"url": one["url"][3:] + "/"}) for one in each),
    ],
    ids=["array", "indented array", "last comma", "indented objects", "post", "url"],
)
def test_other_forms_run_and_resume(batch, tmp_path, save):
    def texts(records):
        return {name: answer for name, (_, answer) in answers(records).items()}

    saved, out = save(list(map(json.loads, GOOD))).encode("utf-8-sig"), tmp_path / "saved.jsonl"
    whole = batch(saved, out.name)
    assert texts(whole) == texts(batch(GOOD))
    out.write_bytes(out.read_bytes()[:-20])
    resumed = batch(saved, out.name)
    assert (resumed[:2], answers(resumed)) == (whole[:2], answers(whole))


def test_a_fault_in_an_array_is_placed(batch):
    [_, bad] = sorted(batch(["[", f"{GOOD[0]},", "", line("d"), "]"]), key=lambda r: r["custom_id"])
    assert bad["error"]["line"] == 4
    with pytest.raises(SetupError, match="line 3 column"):
        batch(["[", f"{GOOD[0]},", GOOD[1][:30]], "other.jsonl")


def test_half_a_surrogate_pair_in_a_line(batch):
    def request(text):
        body = {"input": text, "instructions": text, "seed": 0, "max_output_tokens": 5}
        return json.dumps({"custom_id": text, "url": "/v1/responses", "body": body})

    got = {r["custom_id"]: r["response"]["body"] for r in batch(map(request, "\ud83d\ufffd"))}
    cut, mended = got["\ud83d"], got["\ufffd"]
    assert cut["instructions"] == "\ufffd"
    assert cut["output"][0]["content"] == mended["output"][0]["content"]


def test_a_bad_line_fails_alone(batch):
    bad = {
        "{": "not JSON",
        "[1]": "object",
        GOOD[0]: "custom_id",
        line("d", "/v1/audio"): "url",
        line("e", prompt="a", top_p=7): "top_p",
        line("f"): "prompt",
        line("g", "/v1/responses", input="a", previous_response_id="r"): "stored",
        "[" * 9999: "not JSON",
    }
    data = "\n".join([*GOOD, "", *bad]).encode() + b"\n" + line("h", prompt="é").encode("latin-1")
    errors = {r["error"]["line"]: r["error"]["message"] for r in batch(data) if r["error"]}
    assert sorted(errors) == list(range(5, 14))
    for number, named in enumerate([*bad.values(), "UTF-8"], 5):
        assert named in errors[number]
    assert len(batch(data)) == 12  # A second run adds nothing.


def test_a_mended_line_replaces_its_error(batch):
    batch([*GOOD, line("d", prompt="a", top_p=7)])
    assert sorted(answers(mended := batch([*GOOD, line("d", prompt="a")]))) == list("abcd")
    assert len(mended) == 4


def test_requests_from_a_pipe(tiny, tmp_path):
    command = [*COMMAND, "batch", tiny, "-i", "/dev/stdin", "-o", tmp_path / "out.jsonl"]
    subprocess.run(command, input="\n".join(GOOD).encode(), check=True, capture_output=True)
    assert sorted(answers(records(tmp_path / "out.jsonl"))) == list("abc")


def test_lines_are_ordered_for_the_cache(batch):
    lines = [line(str(n), prompt="abcd"[n % 4] * 200 + str(n), max_tokens=1) for n in range(40)]
    usages = [
        r["response"]["body"]["usage"] for r in batch(lines, kv_cache_tokens=256, max_num_seqs=1)
    ]
    # The cache holds one prefix, so in the file's order there would be no hits.
    assert sum(usage["prompt_tokens_details"]["cached_tokens"] > 150 for usage in usages) > 20


@pytest.mark.parametrize("results", ["in.jsonl", "out.jsonl"])
def test_it_writes_over_nothing_else(batch, tmp_path, results):
    batch(GOOD)
    with pytest.raises(SetupError, match="other results"):
        batch(GOOD[:1], results)
    assert (len(records(tmp_path / "in.jsonl")), len(records(tmp_path / "out.jsonl"))) == (1, 3)


def test_it_resumes_after_a_kill(batch, tiny, tmp_path):
    lines = [line(str(n), prompt=f"{n}", max_tokens=60, ignore_eos=True) for n in range(200)]
    expected, out = answers(batch(lines, "whole.jsonl")), tmp_path / "out.jsonl"
    command = [
        *COMMAND,
        "batch",
        tiny,
        "-i",
        tmp_path / "in.jsonl",
        "-o",
        out,
        "--max-num-seqs=2",
        "--threads=1",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: out.exists() and out.stat().st_size > 2000)
        process.kill()
    out.write_bytes(cut := out.read_bytes()[:-20])
    assert cut.count(b"\n") < 200
    resumed = batch(lines)
    assert (len(resumed), answers(resumed)) == (200, expected)


def test_a_full_temporary_folder_is_named(tiny, tmp_path):
    requests = tmp_path / "in.jsonl"
    requests.write_text("\n".join(line(str(i), prompt=f"{i}" * 9999) for i in range(200)))
    limited = ["sh", "-c", 'ulimit -f 1024 && exec "$@"', "sh", *COMMAND]  # Blocks, of any file.
    command = [*limited, "batch", tiny, "-i", requests, "-o", tmp_path / "out.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "set TMPDIR" in done.stderr and "Traceback" not in done.stderr
