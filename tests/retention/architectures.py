"""A tiny model of any architecture in transformers, made by shrinking its default configuration."""

import torch
import transformers

from tests.retention.language import SIZES, jitter, scored_logits, stock

SHRUNK = SIZES | {
    "num_key_value_heads": 4, "head_dim": 8, "n_embd": 32, "d_model": 32, "n_layer": 2, "n_layers": 2,
    "num_layers": 2, "n_head": 4, "n_heads": 4, "num_heads": 4, "ffn_dim": 48, "ffn_hidden_size": 48,
    "n_inner": 48, "d_inner": 48, "dff": 48, "emb_dim": 32, "embedding_size": 32, "embedding_dim": 32,
    "word_embed_proj_dim": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48,
    "encoder_layers": 2, "rotary_dim": 4, "n_positions": 128, "max_target_positions": 128, "is_decoder": True,
    "is_encoder_decoder": False, "decoder_start_token_id": 1, "sliding_window": 8, "window_size": 8,
    "attention_chunk_size": 12, "attention_window_size": 8, "moe_intermediate_size": 16, "num_experts": 4,
    "num_local_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4, "num_experts_per_tok": 2, "moe_k": 2,
    "moe_topk": 2, "n_group": 1, "topk_group": 1, "shared_expert_intermediate_size": 16,
    "shared_intermediate_size": 16, "intermediate_size_mlp": 48, "dense_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 16, "expert_ffn_hidden_size": 16, "first_k_dense_replace": 1,
    "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8,
    "index_topk": 16, "index_head_dim": 16, "index_n_heads": 2, "kv_channels": 8, "lru_width": 32,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 4,
    "linear_num_value_heads": 4, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64,
    "mamba_d_state": 8, "mamba_chunk_size": 16, "mamba_num_heads": 4, "mamba_head_dim": 16,
    "ssm_state_size": 8, "state_size": 8, "n_groups": 1, "chunk_size": 16, "attention_hidden_size": 32,
    "attn_layer_period": 2, "attn_layer_offset": 1, "vocab_size_per_layer_input": 100,
    "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0, "global_head_dim": 8,
    "final_logit_softcapping": 2.0, "logits_soft_cap": 2.0, "logit_scale": 0.5, "logits_scaling": 2.0,
    "depth": 1,
}  # fmt: skip
SPECIAL = {
    "mamba2": {"head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "xmod": {"default_language": "en_XX"},
    "xlnet": {"d_head": 8},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4},
    "zamba": {"num_hidden_layers": 4},
    "kimi_linear": {"num_experts_per_token": 2, "layer_types": ["linear_attention", "full_attention"]},
    "bailing_hybrid": {"num_experts": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "kolibri1_1": {"head_dim": 16},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 8},
    "inkling2_text": {"unpadded_vocab_size": 90},
    "inkling2_loop_text": {"unpadded_vocab_size": 90},
}


def shrunk_config(config_class, special):
    own = config_class().to_dict()
    settings = {key: value for key, value in SHRUNK.items() if key in own and not isinstance(own[key], list)}
    for name in config_class.sub_configs:
        if isinstance(own.get(name), dict):
            settings[name] = shrunk_config(type(getattr(config_class(), name)), {}).to_dict()
    return config_class(**settings | special)


def tiny(kind):
    """The model, once stock transformers has shown that it runs."""
    torch.manual_seed(0)
    with stock():
        config = shrunk_config(transformers.CONFIG_MAPPING[kind], SPECIAL.get(kind, {}))
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if size > 20e6:
            raise ValueError(f"{size:,} weights is not tiny")
        model = jitter(transformers.AutoModelForCausalLM.from_config(config).float().eval(), 0.15, seed=0)
    if not scored_logits(model, list(range(5, 100)), 1).isfinite().any():
        raise ValueError("its logits are not finite")
    return model
