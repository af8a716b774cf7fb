"""vLLM's arguments that are not ours, as of its 0.36. A name may have `*` for any text."""

from typing import NamedTuple

# Each of these asks for what we always do, or tunes a part of vLLM that we have no need of: its
# kernels, processes, reserved memory or logs. None changes a reply.
NO_EFFECT_SWITCHES = """
    trust_remote_code enable_auto_tool_choice enable_chunked_prefill enable_prompt_tokens_details
    enable_request_id_headers enable_tokenizer_info_endpoint enable_prompt_token_ids
    enable_scale_out enable_lora_embedding_modules fully_sharded_loras
    specialize_active_lora async_scheduling scheduler_reserve_full_isl enable_prefill_hold
    long_prefill_token_threshold_adaptive disable_custom_all_reduce disable_cascade_attn
    disable_hybrid_kv_cache_manager enable_extensible_kv_cache kv_sharing_fast_prefill
    enable_mamba_shared_prefix_checkpoint swa_bounded_replay use_replayssm use_fp64_gumbel
    enable_flashinfer_autotune enable_flash_late_interaction monokernel enable_cumem_allocator
    enable_shm_tensor_arena numa_bind skip_mm_profiling
    disable_chunked_mm_input mm_device_do_normalize allow_deprecated_quantization
    use_tqdm_on_load release_weight_page_cache shuffle_safetensors_files
    disable_log_stats disable_log_requests enable_log_requests enable_log_deltas log_error_stack
    aggregate_engine_logging disable_uvicorn_access_log disable_fastapi_docs jit_monitor_verbose
    fail_on_environ_validation enable_sleep_mode enable_expert_parallel
""".split()  # noqa: SIM905
NO_EFFECT_VALUES = """
    block_size swap_space cpu_offload_gb cpu_offload_params offload_* scheduling_policy watermark
    max_num_scheduled_tokens max_num_partial_prefills max_long_partial_prefills
    long_prefill_token_threshold prefill_hold_* prefill_schedule_interval cache_aware_admission_*
    async_scheduling_depth stream_interval sse_keep_alive_interval prefix_caching_hash_algo
    prefix_cache_retention_interval prefix_match_unit mamba_block_size mamba_cache_mode
    replayssm_buffer_len max_loras max_cpu_loras max_lora_rank max_expert_lora_rank lora_dtype
    lora_split_k_reduction spec_tokens compilation_config optimization_level performance_mode
    cudagraph_capture_sizes max_cudagraph_capture_size max_seq_len_to_capture ir_op_priority
    kernel_config attention_config attention_backend mamba_backend mamba_ssu_algorithm moe_backend
    linear_backend *_prefill_backend *_decode_backend sparse_indexer_topk_backend
    guided_decoding_backend api_server_count renderer_num_workers
    encoder_cache_size mm_processor_cache_* mm_processor_device mm_shm_cache_*
    mm_hasher_algorithm mm_encoder_tp_mode mm_encoder_attn_backend mm_tensor_ipc mm_ipc_*
    code_revision ignore_patterns safetensors_* pt_load_map_location max_parallel_loading_workers
    uvicorn_log_level log_level max_log_len disable_access_log_for_endpoints jit_monitor_mode
    served_model_name
""".split()  # noqa: SIM905


class Refusal(NamedTuple):
    """Why some arguments are refused, unless they are off or have one of the `usual` values."""

    names: str
    reason: str
    usual: tuple[object, ...] = ()


# The first that matches counts.
REFUSALS = [
    Refusal(
        "prefill_context_parallel_size decode_context_parallel_size dcp_* cp_* enable_hc_sp",
        "there is no context or sequence parallelism; use --tensor-parallel-size",
        (1,),
    ),
    Refusal(
        "enable_eplb eplb_config expert_placement_strategy all2all_* "
        "enable_elastic_ep elastic_ep_* enable_ep_weight_filter enable_dbo dbo_* ubatch_size",
        "tensor shards split the experts evenly, and never move them",
    ),
    Refusal(
        "data_parallel_size data_parallel_size_local",
        "for data parallelism, use --replicas or tokenmill route",
        (1,),
    ),
    Refusal(
        "data_parallel_* dp_* disable_nccl_* enable_fault_tolerance fault_tolerance_config "
        "headless headless_* enable_batch_sharded_sampling",
        "for several workers, use --replicas or tokenmill route",
    ),
    Refusal(
        "nnodes master_addr master_port",
        "to span machines, use --distributed-executor-backend ray",
        (1,),
    ),
    Refusal("node_rank", "to span machines, use --distributed-executor-backend ray"),
    Refusal(
        "*distributed_timeout_seconds",
        "a rank that is silent for 5 s has hung, however long a step takes",
    ),
    Refusal(
        "device_ids",
        "use --device cuda:N, from which ranks take the GPUs in turn, or CUDA_VISIBLE_DEVICES",
    ),
    Refusal("numa_bind_*", "threads are pinned to nodes for you; choose cores with taskset"),
    Refusal("kv_cache_memory_bytes num_gpu_blocks_override", "use --kv-cache-tokens or --memory"),
    Refusal(
        "kv_offloading_*",
        "finished prefixes go to disk, and not to another memory; see --disk-cache",
    ),
    Refusal(
        "kv_transfer_config max_num_inflight_kv_loads max_async_kv_loads_per_step",
        "there are no KV connectors; to split prefill from decode, use --role and tokenmill route",
    ),
    Refusal("kv_events_config", "use --kv-events"),
    Refusal("ec_* mm_encoder_only mm_tensor_refs_config", "an image encoder cannot run apart"),
    Refusal(
        "calculate_kv_scales kv_cache_dtype_skip_layers mamba_*cache_dtype mamba_cache_* "
        "enable_mamba_cache_* mamba_config mm_encoder_attn_dtype mm_encoder_fp8_*",
        "the only choice of a cache's precision is --kv-cache-dtype",
        ("auto",),
    ),
    Refusal("quantization_config", "use --quantization int8 or int4"),
    Refusal("spec_method spec_model", "use --speculative"),
    Refusal("max_num_active_seqs", "use --max-num-seqs"),
    Refusal("max_num_queued_*", "use --max-open-requests"),
    Refusal("max_tokenize_tokens h11_*", "use --max-body-size"),
    Refusal(
        "tokenizer tokenizer_revision tokenizer_mode skip_tokenizer_init",
        "the tokenizer is always the one in the model's own files",
        ("auto", "hf", "slow", "fastokens"),
    ),
    Refusal(
        "hf_overrides hf_config_path rope_scaling rope_theta disable_sliding_window config_format "
        "model_weights model_class_overrides engram_config",
        "a model's config cannot be overridden; edit config.json in a copy of its folder",
        ("auto", "hf"),
    ),
    Refusal("hf_token", "set HF_TOKEN, or run hf auth login", (True,)),
    Refusal("model_impl", "there is no transformers backend", ("auto", "vllm")),
    Refusal("model_loader_extra_config", "there are no other loaders of weights"),
    Refusal(
        "generation_config override_generation_config",
        "the defaults are always the model's own; give sampling parameters in each request",
        ("auto",),
    ),
    Refusal(
        "logits_processors logits_processor_pattern masked_token_ids",
        "there are no logits processors; use logit_bias, allowed_token_ids or a grammar",
    ),
    Refusal("watermark_config", "there is no watermarking"),
    Refusal("diffusion_config", "there are no diffusion models"),
    Refusal(
        "return_sampling_mask enable_trace_replay aux_output_config",
        "sampling masks and hidden states are neither returned nor replayed",
    ),
    Refusal("enable_return_routed_experts", "ask for routed_experts in each request"),
    Refusal("return_tokens_as_token_ids", "send return_tokens_as_token_ids in each request"),
    Refusal("enable_force_include_usage", "send stream_options.include_usage in each request"),
    Refusal(
        "default_chat_template_kwargs cohere_*",
        "a server has no defaults for a template's variables; "
        "send chat_template_kwargs in each request",
    ),
    Refusal(
        "reasoning_config reasoning_effort_map anthropic_disabled_thinking_effort",
        "reasoning's markers are inferred; send reasoning_effort or thinking_token_budget "
        "in each request",
        ("auto",),
    ),
    Refusal(
        "structured_outputs_config guided_decoding_*",
        "there is one grammar engine; give its settings in each request's structured_outputs",
    ),
    Refusal("tool_strict_level", "set strict on each tool"),
    Refusal("exclude_tools_when_tool_choice_none", "leave tools out of those requests"),
    Refusal("tool_server", "the server runs no tools of its own"),
    Refusal(
        "chat_template_content_format interleave_mm_strings",
        "content is always given in the form that the template reads; leave it out",
        ("auto",),
    ),
    Refusal("response_role", "a reply's role is always assistant", ("assistant",)),
    Refusal("enable_prompt_embeds enable_mm_embeds", "a prompt cannot be given as embeddings"),
    Refusal("allowed_local_media_path", "a client cannot name local files; send data: URLs"),
    Refusal(
        "mm_processor_kwargs media_io_kwargs trust_request_mm_kwargs video_*",
        "media follow the model's own processor, within --max-image-tokens and --max-video-tokens",
    ),
    Refusal(
        "default_mm_loras enable_tower_connector_lora lora_target_modules max_lora_cls_labels "
        "enable_mixed_moe_lora_format enable_moe_shared_loras",
        "an adapter applies whole, to the text model of a request that names it; use --lora",
    ),
    Refusal(
        "pooler_config override_pooler_config",
        "pooling follows the model's files; send dimensions or normalize in each request",
    ),
    Refusal("task", "use --runner generate or --runner pooling", ("auto", "none")),
    Refusal(
        "sleep_* enable_nccl_comm_suspend checkpoint_prepare_on_startup",
        "sleep frees all of a model, and waking loads it again from its files",
    ),
    Refusal(
        "weight_transfer_config model_share_config",
        "use LLM.update_weights, or --allow-weight-updates, whose one backend is nccl",
    ),
    Refusal(
        "*_plugin endpoint_plugin_* middleware scheduler_cls worker_cls worker_extension_cls "
        "additional_config",
        "there are no plugins",
        ("auto",),
    ),
    Refusal(
        "otlp_traces_endpoint collect_detailed_traces profiler_config ray_workers_use_nsight "
        "enable_layerwise_nvtx_tracing enable_logging_iteration_details",
        "there is no OpenTelemetry or profiler; use --trace",
    ),
    Refusal(
        "*_metrics kv_cache_metrics_sample custom_histogram_buckets show_hidden_metrics_* "
        "enable_server_load_tracking enable_mm_processor_stats",
        "/metrics has one fixed set of metrics",
        ("none",),
    ),
    Refusal(
        "enable_log_outputs logging_config log_config_file",
        "the log has one format, and never holds a prompt or a reply",
    ),
    Refusal("watchdog_config", "/health reports a stalled step, with no flag"),
    Refusal("fingerprint_*", "the fingerprint cannot be changed", ("full",)),
    Refusal("tokens_only", "/inference/v1/generate is always served, beside the other routes"),
    Refusal("uds", "there are no Unix sockets; use --host and --port"),
    Refusal("grpc grpc_port", "there is no gRPC API"),
    Refusal("root_path", "have the proxy strip its prefix"),
    Refusal("enable_offline_docs", "there is no /docs page; /openapi.json lists the routes"),
    Refusal("enable_ssl_refresh", "certificates are not reloaded; restart the server"),
    Refusal(
        "allow_credentials allowed_methods allowed_headers",
        "an --allowed-origin may use any method and header, but no cookies",
        (["*"],),
    ),
]

# Values of our own arguments that name what we find out from the model's files.
DETECTED = {
    "load_format": "hf safetensors fastsafetensors pt gguf",
    "quantization": "awq awq_marlin auto_awq gptq gptq_marlin auto_gptq compressed-tensors gguf "
    "modelopt modelopt_fp4 mxfp4",
    "tool_call_parser": "apertus beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 "
    "deepseek_v32 deepseek_v4 deepseek_v41 dots ergo ernie45 functiongemma gemma4 gigachat3 glm45 "
    "glm47 granite-20b-fc granite4 granite_toolcall_parser hf hunyuan_a13b hy_v3 hy_v4 inkling "
    "internlm jamba k2_horizon kimi_k2 kimi_k3 ling3 llama4_json llama4_pythonic longcat mimo "
    "minicpm5 minimax minimax_m3 muse muse_glimmer musespark olmo3 plamo3 poolside_v1 qwen3_json "
    "qwen4 ripple step3 step3p5 step5 xlam zaya zaya_xml",
    "reasoning_parser": "beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v4 "
    "deepseek_v41 ergo ernie45 gemma4 glm45 glm47 granite_thinking_parser hf holo2 hunyuan_a13b "
    "hy_v3 hy_v4 inkling k2_horizon kimi_k2 kimi_k3 ling3 mimo minicpmv minimax_m2 "
    "minimax_m2_append_think minimax_m3 muse muse_glimmer musespark nemotron_v3 olmo3 plamo3 "
    "poolside_v1 qwen4 ripple step3 step3p5 step5 zaya",
}
