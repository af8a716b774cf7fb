"""The flags that several commands take."""

from typing import Annotated, Any

from typer import Argument, Option

_MODEL = Argument(help="A Hugging Face id, a folder or a GGUF file.", show_default=False)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
Url = Annotated[str | None, Option(help="Use the OpenAI-compatible server at this URL.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of MODEL.")]
Runner = Annotated[str | None, Option(help="pooling makes a chat model embed.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N. auto is the CPU.")]
Backend = Annotated[str | None, Option(help="native or torch. Default: the device's own.")]
Quantization = Annotated[str | None, Option(help="none, int8 or int4 weights.")]
CacheType = Annotated[str | None, Option(help="auto, or int8 for half the KV cache's size.")]
Speculative = Annotated[
    str | None, Option(help="What drafts tokens: auto, off, ngram, self or a smaller model.")
]
DraftQuantization = Annotated[str | None, Option(help="Of that smaller model. Default: int4.")]
LoadFormat = Annotated[str | None, Option(help="dummy makes random weights from config.json.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="Default: all usable cores.")]
Context = Annotated[int | None, Option(help="The context, in tokens. Default: the model's.")]
Memory = Annotated[str | None, Option(help="One budget for weights and caches, such as 4GB.")]
Template = Annotated[str | None, Option(metavar="FILE", help="A Jinja chat template, or its text.")]
Temperature = Annotated[float | None, Option(help="Default: the model's. 0 is greedy.")]
MaxTokens = Annotated[int | None, Option(help="The most tokens in a reply.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Trace = Annotated[str | None, Option(metavar="FILE", help="Write requests' events, for Perfetto.")]
Sequences = Annotated[int, Option(help="Requests wait once this many sequences run.")]

# Of a server or a router.
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")]
MetricsPort = Annotated[
    int | None, Option(min=0, max=65535, help="Serve /metrics and /health there too, with no key.")
]
DrainTimeout = Annotated[
    int, Option(min=0, max=86_400, help="Seconds that open requests get after SIGTERM.")
]
ApiKeys = Annotated[
    list[str] | None,
    Option(envvar="TOKENMILL_API_KEY", help="Clients must send one of these. Repeatable."),
]
ClusterSecret = Annotated[
    str | None,
    Option(envvar="TOKENMILL_CLUSTER_SECRET", help="Authenticates a router to its workers."),
]
AllowedHosts = Annotated[
    list[str] | None, Option(help="Another name for a keyless server on loopback. Repeatable.")
]
AllowedOrigins = Annotated[
    list[str] | None, Option(help="A web origin that may call the server, or *. Repeatable.")
]
MediaHosts = Annotated[
    list[str] | None, Option(help="A host that images may be fetched from. Repeatable.")
]
BodySize = Annotated[str, Option(help="A larger request gets 413.")]
OpenBytes = Annotated[str, Option(help="With so much memory in open requests, large ones get 429.")]
OpenRequests = Annotated[int, Option(min=1, help="With so many running or waiting, more get 429.")]
StateDir = Annotated[
    str | None, Option(help="For stored responses. Default: the user's data folder.")
]
StateDays = Annotated[int, Option(min=1, max=100_000, help="How long a response is kept.")]


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
