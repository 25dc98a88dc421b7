"""The configs of tiny models of today's open families, each in the layout of its published checkpoints."""

_DENSE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
_HEADS = _DENSE | {"head_dim": 32}  # the least that vLLM's CPU attention takes
_WINDOWS = _HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_BIASED_ROUTERS = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DELTA_NET = _HEADS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # transformers assumes these, and vLLM reads them
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 256}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}

LANGUAGE_MODELS = {
    "qwen3": _HEADS | {"tie_word_embeddings": False},
    "olmo3": _DENSE | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "smollm3": _DENSE | {"no_rope_layer_interval": 2},
    "phi3": _DENSE,
    "qwen3_moe": _HEADS | _EXPERTS | {"num_experts": 4},
    "deepseek_v3": _DENSE | _BIASED_ROUTERS | _LATENT | {"num_key_value_heads": 4} | _SIGMOID,
    "glm4_moe": _HEADS | _BIASED_ROUTERS,
    "gemma3": _WINDOWS,
    "gemma4": _WINDOWS
    | {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}
    | {"pad_token_id": 4},  # its wrapper cannot run without one
    "qwen3_5": _DELTA_NET | {"rope_parameters": _MROPE | {"mrope_interleaved": True}},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "lfm2": _HEADS
    | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    | {"block_dim": 64, "conv_dim": 64},
    "granitemoehybrid": _DENSE
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 64},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral3": _HEADS | {"model_type": "ministral3", "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}},
}
NAMES = list(LANGUAGE_MODELS)
# The published sizes of latent attention, which vLLM's kernels need.
WIDE_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}

GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
_GEMMA_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
# Those families' other published forms, which are all mixtures of experts.
SIBLINGS = {
    "gemma4+experts": _WINDOWS | GEMMA_EXPERTS | _GEMMA_LARGE | {"global_head_dim": 64, "pad_token_id": 4},
    "granitemoehybrid+experts": LANGUAGE_MODELS["granitemoehybrid"]
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe_lite": LANGUAGE_MODELS["deepseek_v3"],
    "lfm2_moe": LANGUAGE_MODELS["lfm2"] | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
    "qwen3_5_moe": LANGUAGE_MODELS["qwen3_next"] | LANGUAGE_MODELS["qwen3_5"],
}
WITH_SIBLINGS = [*NAMES, *SIBLINGS]


def model_type(name):
    return name.partition("+")[0]


_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_PATCHES = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_GEMMA_PATCHES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
# The families that are published with a vision tower: what their config has beside `text_config`.
TOWERS = {
    "gemma3": {"vision_config": _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _TOWER | _GEMMA_PATCHES | {"position_embedding_size": 16}},
    "qwen3_5": {"vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}},
    "mistral3": {"vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 16}},
}
TOWERS["qwen3_5_moe"] = TOWERS["qwen3_5"]
