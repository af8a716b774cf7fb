"""The flags of `tokenmill serve`."""

from typing import Annotated

from typer import Argument, Option

from tokenmill.cli import flags
from tokenmill.cli.flags import given
from tokenmill.errors import SetupError
from tokenmill.options import Options, parse_size
from tokenmill.server.settings import Settings


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...", help="Hugging Face ids, folders or GGUF files.", show_default=False
        ),
    ],
    host: flags.Host = Settings.host,
    port: flags.Port = Settings.port,
    metrics_port: flags.MetricsPort = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="One for each MODEL. Default: MODEL.")
    ] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A PEFT adapter to serve. Repeatable.")
    ] = None,
    runner: flags.Runner = None,
    truncate_inputs: Annotated[
        bool, Option("--truncate-inputs", help="Cut an embedder's overlong inputs to its context.")
    ] = False,
    chat_template: flags.Template = None,
    trust_request_chat_template: Annotated[
        bool, Option("--trust-request-chat-template", help="Let a request bring its own template.")
    ] = False,
    revision: flags.Revision = None,
    load_format: flags.LoadFormat = None,
    device: flags.Device = None,
    backend: flags.Backend = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.CacheType = None,
    speculative: flags.Speculative = None,
    speculative_quantization: flags.DraftQuantization = None,
    threads: flags.Threads = None,
    max_model_len: flags.Context = None,
    memory: flags.Memory = None,
    gpu_memory_utilization: Annotated[
        float, Option(help="The share of a GPU's memory to take.")
    ] = Options.gpu_memory_utilization,
    enforce_eager: Annotated[
        bool, Option("--enforce-eager", help="On a GPU, use no CUDA graphs and no early launch.")
    ] = False,
    kv_cache_tokens: Annotated[int | None, Option(help="Fixes the KV cache's size.")] = None,
    max_output_tokens: Annotated[int | None, Option(help="Caps every request's output.")] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(help="The most tokens in a step. Default: 256, or 8192 on a GPU.")
    ] = None,
    max_num_seqs: flags.Sequences = Options.max_num_seqs,
    reasoning_parser: Annotated[str | None, Option(help="Default: found in the template.")] = None,
    tool_call_parser: Annotated[str | None, Option(help="Default: found in the template.")] = None,
    loop_guard: Annotated[
        str | None, Option(help="off, stop or retry. Default: a loop only closes reasoning.")
    ] = None,
    stop_at_tool_response: Annotated[
        bool, Option(help="End a turn where the model makes up a <tool_response>.")
    ] = True,
    drain_timeout: flags.DrainTimeout = Settings.drain_seconds,
    api_key: flags.ApiKeys = None,
    allowed_host: flags.AllowedHosts = None,
    allowed_origin: flags.AllowedOrigins = None,
    allowed_media_host: flags.MediaHosts = None,
    max_body_size: flags.BodySize = "32MB",
    max_open_requests: flags.OpenRequests = Settings.max_open_requests,
    max_open_bytes: flags.OpenBytes = "400MB",
    state_dir: flags.StateDir = None,
    state_days: flags.StateDays = Settings.state_days,
    cluster_secret: flags.ClusterSecret = None,
    advertised_url: Annotated[
        list[str] | None,
        Option(metavar="URL", help="Its URL to a router, if that is a proxy or a mapped port."),
    ] = None,
    role: Annotated[
        str, Option(help="prefill, decode or both: its part in a router's long prompts.")
    ] = Settings.role,
    kv_events: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Publish cached blocks over ZeroMQ, with no key."),
    ] = None,
    kv_events_replay: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Send missed events again from here.")
    ] = None,
    kv_events_name: Annotated[
        str | None, Option(help="This worker's name in their topic. Default: HOST:PORT.")
    ] = None,
    replicas: Annotated[
        int | None, Option(min=1, max=4096, help="Run so many copies on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Their cluster. Default: a local one.")
    ] = None,
    trace: flags.Trace = None,
) -> None:
    """Serve each MODEL over OpenAI's and Anthropic's HTTP APIs."""
    from tokenmill.server import run

    if ray_address is not None and not (replicas and ray_address):
        raise SetupError("--ray-address needs a HOST:PORT, and --replicas")
    names = served_model_name or models
    if len({*names}) != len(names) or len(names) != len(models):
        raise SetupError("each MODEL needs a --served-model-name of its own, or none")
    if models[1:] and (
        own := given(revision=revision, chat_template=chat_template, trace=trace, runner=runner)
    ):
        raise SetupError(f"--{min(own).replace('_', '-')} is for one MODEL; leave it out")
    loras = dict(one.partition("=")[::2] for one in lora or ())
    if len(loras) != len(lora or ()) or not all([*loras, *loras.values()]):
        raise SetupError("each --lora must be NAME=PATH, with a name of its own")
    options = Options(
        models[0],
        allowed_media_hosts=allowed_media_host or (),
        revision=revision,
        chat_template=chat_template,
        trust_request_chat_template=trust_request_chat_template,
        threads=threads,
        memory=memory,
        gpu_memory_utilization=gpu_memory_utilization,
        kv_cache_tokens=kv_cache_tokens,
        max_model_len=max_model_len,
        max_output_tokens=max_output_tokens,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=max_num_seqs,
        loop_guard=loop_guard,
        enforce_eager=enforce_eager,
        truncate_inputs=truncate_inputs,
        trace=trace,
        stop_at_tool_response=stop_at_tool_response,
        **given(
            reasoning_parser=reasoning_parser,
            tool_call_parser=tool_call_parser,
            load_format=load_format,
            runner=runner,
            device=device,
            backend=backend,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            speculative=speculative,
            speculative_quantization=speculative_quantization,
        ),
    )
    settings = Settings(
        host=host,
        port=port,
        metrics_port=metrics_port,
        drain_seconds=drain_timeout,
        api_keys=api_key or (),
        allowed_hosts=allowed_host or (),
        allowed_origins=allowed_origin or (),
        max_body_bytes=parse_size(max_body_size, "--max-body-size"),
        max_open_requests=max_open_requests,
        max_open_bytes=parse_size(max_open_bytes, "--max-open-bytes"),
        state_dir=state_dir,
        state_days=state_days,
        cluster_secret=cluster_secret,
        advertised_urls=advertised_url or (),
        role=role,
        kv_events=kv_events,
        kv_events_replay=kv_events_replay,
        kv_events_name=kv_events_name,
    )
    named = dict(zip(names, models, strict=True))
    if replicas:
        from tokenmill.router.ray.run import serve as serve_on_ray

        return serve_on_ray(options, named, loras, settings, replicas, ray_address)
    run.serve(options, named, loras, settings)
