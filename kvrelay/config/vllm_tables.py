"""What each flag of `vllm serve` means here. The lists cover vLLM 0.36, and common older flags."""

# vLLM's one-dash flags, as keys.
SHORT_FLAGS = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}

# Each of these flags gives its value to the settings beside it.
RENAMED = {
    "api_server_count": ("routers",),
    "async_scheduling": ("overlap",),
    "data_parallel_size": ("decode",),
    "device_memory_utilization": ("gpu_memory_utilization",),
    "max_num_batched_tokens": ("max_batch_tokens", "max_prefill_tokens"),
    "max_num_seqs": ("max_batch_size",),
    "num_gpu_blocks_override": ("kv_blocks",),
    "port": ("http_port",),
    "shutdown_timeout": ("drain_timeout",),
    "ssl_certfile": ("tls_cert",),
    "ssl_keyfile": ("tls_key",),
    "tensor_parallel_size": ("prefill_tp", "decode_tp"),
}

_CHECKPOINT_METHODS = (
    "awq awq-marlin compressed-tensors gptq gptq-marlin modelopt modelopt-fp4 moe-wna16 mxfp4"
)
# vLLM's words for the values of the settings that have the same name here. None is the default.
VALUE_SPELLINGS: dict[str, dict[str, str | None]] = {
    "attention_backend": {"triton-attn": "triton"},
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8-e4m3": "fp8"},
    "load_format": {"auto": "safetensors"},
    "log_level": {"error": "warning", "critical": "warning"},
    "max_model_len": {"-1": None, "auto": None},
    "model_impl": {"vllm": "native"},
    "quantization": dict.fromkeys(_CHECKPOINT_METHODS.split()),  # The checkpoint names its own.
}

# The `tool_format` for each parser. vLLM has one for both of Mistral's, so the template decides.
TOOL_FORMATS = {
    "deepseek_v3": "deepseek-v3",
    "deepseek_v31": "deepseek-v31",
    "glm45": "glm45",
    "glm47": "glm47",
    "granite": "granite",
    "granite4": "hermes",
    "hermes": "hermes",
    "kimi_k2": "kimi-k2",
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "mistral": "auto",
    "openai": "harmony",
    "qwen3_coder": "qwen3-coder",
    "qwen3_json": "hermes",
    "qwen3_xml": "qwen3-coder",
}

# These switches ask for what kvrelay always does. Those with advice are refused when turned off.
ALWAYS_ON = {
    "enable_auto_tool_choice": None,
    "enable_chunked_prefill": "raise --max-prefill-tokens and give --scheduler fifo",
    "enable_prefix_caching": "send each request a cache_salt of its own",
    "enable_prompt_tokens_details": None,
    "enable_reasoning": None,
    "enable_request_id_headers": None,
}

# With one of these values, a flag asks for what kvrelay does anyway. Any other gets its `ADVICE`.
USUAL_VALUES = {
    "allowed_headers": ('["*"]', "*"),
    "allowed_methods": ('["*"]', "*"),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": ("0", "0.0"),
    "decode_context_parallel_size": ("1",),
    "distributed_executor_backend": ("mp", "ray", "uni"),
    "generation_config": ("auto",),
    "logprobs_mode": ("raw_logprobs",),
    "max_logprobs": tuple(map(str, range(21))),
    "nnodes": ("1",),
    "node_rank": ("0",),
    "pipeline_parallel_size": ("1",),
    "prefill_context_parallel_size": ("1",),
    "reasoning_parser": (
        *("deepseek_r1", "deepseek_v3", "glm45", "glm47"),
        *("kimi_k2", "mistral", "openai_gptoss", "qwen3"),
    ),
    "response_role": ("assistant",),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs", "priority"),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf", "slow"),
}


def _keys(flags: str) -> list[str]:
    return flags.replace("-", "_").split()


# A command works without these, so they are ignored with a warning.
IGNORED_SWITCHES = _keys("""
    aggregate-engine-logging disable-cascade-attn disable-custom-all-reduce disable-fastapi-docs
    disable-frontend-multiprocessing disable-log-stats disable-mm-preprocessor-cache
    disable-uvicorn-access-log enable-flashinfer-autotune
    fully-sharded-loras log-error-stack skip-mm-profiling trust-remote-code
    use-tqdm-on-load use-v2-block-manager
""")
IGNORED_OPTIONS = _keys("""
    compilation-config disable-access-log-for-endpoints guided-decoding-backend limit-mm-per-prompt
    max-cpu-loras max-cudagraph-capture-size max-log-len max-parallel-loading-workers
    max-seq-len-to-capture mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type
    num-scheduler-steps optimization-level performance-mode prefix-caching-hash-algo
    safetensors-load-strategy seed stream-interval swap-space uvicorn-log-level
""")

_FLAGS_BY_ADVICE = {
    # The model and its files
    "set HF_HUB_CACHE to the folder": "download-dir",
    "set HF_TOKEN in the environment": "hf-token",
    "kvrelay reads only the model's own config.json and tokenizer.json: serve a folder with the"
    " files that you want": """
        code-revision config-format hf-config-path hf-overrides model-class-overrides rope-scaling
        rope-theta tokenizer tokenizer-mode tokenizer-revision disable-sliding-window""",
    "sampling defaults come from the model's generation_config.json: change that file, or set"
    " them in each request": "generation-config override-generation-config",
    "kvrelay loads safetensors in one way: leave it out": """
        ignore-patterns model-loader-extra-config pt-load-map-location release-weight-page-cache
        safetensors-prefetch-block-size safetensors-prefetch-num-threads shuffle-safetensors-files
        checkpoint-prepare-on-startup model-share-config""",
    "use --quantization or --kv-cache-dtype; a quantized checkpoint needs no flag": """
        allow-deprecated-quantization calculate-kv-scales kv-cache-dtype-skip-layers
        quantization-config""",
    "the weights must fit the device: use --quantization or -tp": """
        cpu-offload-gb cpu-offload-params offload-backend offload-group-size offload-num-in-group
        offload-params offload-prefetch-step""",
    "kvrelay only generates text, from tokens and images: keep such a model on vLLM": """
        convert diffusion-config enable-flash-late-interaction enable-mm-embeds enable-prompt-embeds
        engram-config max-lora-cls-labels pooler-config runner task video-pruning-method
        video-pruning-rate""",
    "use `kvrelay rollout` to replace weights, and `kvrelay models remove` to free GPUs": """
        enable-cumem-allocator enable-nccl-comm-suspend enable-sleep-mode sleep-mode-backend
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names weight-transfer-config""",
    # Workers
    "a worker is not split by layer or by context: use -tp, or -dp with -ep": """
        cp-kv-cache-interleave-size dcp-comm-backend dcp-kv-cache-interleave-size dcp-q-replicate
        decode-context-parallel-size pipeline-parallel-size pp-microbatch-min-tokens
        prefill-context-parallel-size""",
    "run one command, with --address to join a Ray cluster and -dp for the number of ranks": """
        data-parallel-address data-parallel-backend data-parallel-external-lb
        data-parallel-coordinator-startup-timeout-seconds data-parallel-hybrid-lb
        data-parallel-multi-port-external-lb data-parallel-rank data-parallel-rpc-port
        data-parallel-size-local data-parallel-start-rank data-parallel-supervisor-port
        distributed-executor-backend headless headless-client-handshake-address master-addr
        master-port nnodes node-rank""",
    "experts are divided evenly, and reached by torch's all-to-all: leave it out": """
        all2all-backend all2all-timeout-seconds dbo-decode-token-threshold
        dbo-prefill-token-threshold dbo-schedule elastic-ep-max-dp-size enable-dbo
        enable-elastic-ep enable-ep-weight-filter enable-eplb eplb-config
        expert-placement-strategy ubatch-size""",
    "set CUDA_VISIBLE_DEVICES in the environment": "device-ids",
    "use --threads, or start kvrelay under numactl": "numa-bind numa-bind-cpus numa-bind-nodes",
    "failed workers are always replaced: see --worker-timeout and --step-timeout": """
        cpu-distributed-timeout-seconds distributed-timeout-seconds enable-fault-tolerance
        dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s
        dp-supervisor-probe-timeout-s fault-tolerance-config watchdog-config""",
    # The KV cache and scheduling
    "use --kv-blocks or --gpu-memory-utilization": """
        enable-extensible-kv-cache kv-cache-memory-bytes""",
    "use --swap-host-mib and --swap-disk-mib": "kv-offloading-backend",
    "kvrelay moves the KV itself: use --prefill and --decode": """
        ec-manager-config ec-transfer-config enable-scale-out kv-transfer-config
        max-async-kv-loads-per-step max-num-inflight-kv-loads""",
    "KV events are always on: read them with the WatchKvEvents RPC": """
        ec-events-config kv-events-config""",
    "use --max-requests, which counts queued and running requests together": """
        max-num-queued-reqs max-num-queued-tokens""",
    "use --max-num-seqs or --max-num-batched-tokens": """
        max-num-active-seqs max-num-scheduled-tokens""",
    "use --itl-target or --mixed-slice-tokens to bound how prompts delay decoding": """
        enable-prefill-hold long-prefill-token-threshold long-prefill-token-threshold-adaptive
        max-long-partial-prefills max-num-partial-prefills prefill-hold-max-wait
        prefill-hold-ttft-weight prefill-schedule-interval""",
    "use --scheduler, and send a priority with urgent requests": """
        cache-aware-admission-threshold cache-aware-admission-window preemption-mode scheduler-cls
        scheduler-reserve-full-isl scheduling-policy watermark""",
    "use --speculative, with --draft-model and --num-drafts": """
        ngram-prompt-lookup-max ngram-prompt-lookup-min num-speculative-tokens spec-method
        spec-model spec-tokens speculative-model""",
    # Requests and replies
    "send chat_template_kwargs or reasoning_effort in each request, or use --chat-template": """
        anthropic-disabled-thinking-effort default-chat-template-kwargs reasoning-effort-map""",
    "change the prompt's form with --chat-template": """
        chat-template-content-format cohere-format cohere-is-reasoning-model
        exclude-tools-when-tool-choice-none response-role trust-request-chat-template""",
    "kvrelay finds thinking in <think> or [THINK] tags and in gpt-oss's channels, and no other"
    " kind: leave it out": "reasoning-config reasoning-parser",
    "grammars have one backend: leave it out, and set strict on a tool that needs one": """
        structured-outputs-config tool-strict-level""",
    "kvrelay runs no tools itself: run them in the client": "tool-server",
    "kvrelay gives the model's own logprobs, with up to 20 alternatives: leave it out": """
        logprobs-mode max-logprobs""",
    "send token ids as the prompt, and return_token_ids in each request": """
        enable-prompt-token-ids return-tokens-as-token-ids skip-tokenizer-init tokens-only""",
    "send stream_options.include_usage in each request": "enable-force-include-usage",
    "send logit_bias in each request": "masked-token-ids",
    "send images as data URLs, or use --allowed-media-domains": "allowed-local-media-path",
    "images go through the checkpoint's own processor: change its preprocessor_config.json": """
        interleave-mm-strings media-io-kwargs trust-request-mm-kwargs""",
    "adapters need only --lora-modules, --max-loras and --max-lora-rank: leave it out": """
        default-mm-loras enable-lora-embedding-modules enable-mixed-moe-lora-format
        enable-moe-shared-loras enable-tower-connector-lora lora-dtype lora-extra-vocab-size
        lora-split-k-reduction lora-target-modules max-expert-lora-rank specialize-active-lora""",
    # The servers
    "kvrelay's own gRPC API is always served, on --grpc-port": "grpc",
    "do this in a reverse proxy in front of kvrelay": """
        allow-credentials allowed-headers allowed-methods enable-ssl-refresh h11-max-header-count
        h11-max-incomplete-event-size middleware root-path sse-keep-alive-interval ssl-ca-certs
        ssl-cert-reqs ssl-ciphers uds""",
    "use --otlp-endpoint, with the collector's OTLP/HTTP address": """
        collect-detailed-traces otlp-traces-endpoint""",
    "use --log-level and --log-format; no log line has a prompt or a reply": """
        enable-log-deltas enable-log-outputs enable-logging-iteration-details logging-config""",
    "use --vllm-metrics, /cluster, or the receipt in each reply": """
        cudagraph-metrics custom-histogram-buckets enable-mfu-metrics enable-per-request-metrics
        enable-server-load-tracking kv-cache-metrics kv-cache-metrics-sample
        per-request-spec-decode-metrics show-hidden-metrics-for-version""",
    "kvrelay loads no plug-ins: leave it out": """
        endpoint-plugin-stop-timeout io-processor-plugin logits-processors reasoning-parser-plugin
        tool-parser-plugin worker-cls worker-extension-cls""",
    "kvrelay has no such feature: leave it out": """
        aux-output-config enable-offline-docs enable-return-routed-experts
        enable-tokenizer-info-endpoint enable-trace-replay fail-on-environ-validation
        fingerprint-mode fingerprint-value max-tokenize-tokens mm-encoder-only
        mm-tensor-refs-config renderer-num-workers return-sampling-mask watermark-config""",
    "it tunes vLLM's own engine: leave it out, or give it in --engine-args with --engine vllm": """
        additional-config async-scheduling-depth attention-config cuda-graph-sizes
        cudagraph-capture-sizes disable-chunked-mm-input disable-hybrid-kv-cache-manager
        disable-nccl-for-dp-synchronization dp-sync-interval enable-batch-sharded-sampling
        enable-hc-sp enable-layerwise-nvtx-tracing enable-mamba-cache-stochastic-rounding
        enable-mamba-shared-prefix-checkpoint enable-shm-tensor-arena encoder-cache-size
        gdn-prefill-backend ir-op-priority jit-monitor-mode jit-monitor-verbose kda-decode-backend
        kda-prefill-backend kernel-config kv-sharing-fast-prefill linear-backend mamba-backend
        mamba-block-size mamba-cache-dtype mamba-cache-mode mamba-cache-philox-rounds
        mamba-prefill-backend mamba-ssm-cache-dtype mamba-ssu-algorithm mm-device-do-normalize
        mm-encoder-attn-backend mm-encoder-attn-dtype mm-encoder-fp8-scale-path
        mm-encoder-fp8-scale-save-every-wrap mm-encoder-fp8-scale-save-margin
        mm-encoder-fp8-scale-save-path mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-device
        mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb mm-tensor-ipc moe-backend
        monokernel prefix-cache-retention-interval prefix-match-unit profiler-config
        ray-workers-use-nsight replayssm-buffer-len sparse-indexer-topk-backend swa-bounded-replay
        use-fp64-gumbel use-replayssm""",
}
# What to do in place of each flag that has no equivalent.
ADVICE = {key: advice for advice, flags in _FLAGS_BY_ADVICE.items() for key in _keys(flags)}
