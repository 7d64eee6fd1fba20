"""Tiny random mixtures of experts of several families, in folders."""

import shutil

import torch
import transformers

from tests.domains.language.harness import SIZES

_COMMON = SIZES | {"num_key_value_heads": 2, "intermediate_size": 8, "num_experts_per_tok": 2}
_COMMON |= {"pad_token_id": None}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 6},  # grouped_mm cannot take that size.
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 4, "rope_parameters": {"rope_type": "default"}},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
    | {"n_group": 2, "topk_group": 1, "kv_lora_rank": 4, "q_lora_rank": 4, "v_head_dim": 4}
    | {"qk_rope_head_dim": 2, "qk_nope_head_dim": 2},
}


def write_mixture(folder, family, tokenizer_folder, dtype=torch.float32, **entries):
    shutil.copytree(tokenizer_folder, folder, ignore=shutil.ignore_patterns("model.*", "config.json"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | entries)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def opened(opener, *arguments, **keywords):
    """Opens a model whose experts run one by one, which works for any size and dtype."""
    return opener.from_pretrained(*arguments, experts_implementation="eager", **keywords)
