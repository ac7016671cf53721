"""Every language model class of the installed transformers, made tiny."""

import contextlib
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import revcore as rc
from tests.torch.wrap.models import Logits

WORDS, BATCH, LENGTH = 211, 2, 12
KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
CLASSES = {
    name: model_type for names in KINDS.values() for model_type, name in names.items()
}

# By a pattern for a field's name. The first that matches counts.
SIZES = {
    r"(src_|tgt_|decoder_|text_|unpadded_)?vocab_size(_per_layer_input)?|n_words": WORDS,
    r"hidden_size|d_model|n_embd|n_embed|emb_dim|dim|embed_dim|embedding_(size|dim)"
    r"|word_embed_proj_dim|(input|output)_embedding_size|attention_hidden_size"
    r"|lru_width|true_hidden_size|intra_bottleneck_size": 32,
    r".*intermediate_size.*|.*ffn_(hidden_size|dim)|d_ff|dff|d_inner|n_inner|hidden_dim"
    r"|feed_forward_size": 48,
    r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers": 4,
    r".*(attention|key_value|kv)_heads|n_heads?|num_heads": 2,
    r"(global_|attention_|swa_|v_)?head_dim|d_kv|d_head|kv_channels": 16,
    r".*lora_rank|hidden_size_per_layer_input|.*state_size|mamba_d_state": 8,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|n_groups|first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(mamba_)?chunk_size": 4,
    r"(pad|bos|eos|decoder_start|sep|cls|mask)_token_id": 1,
}
# Where a rebuilt head goes wrong in silence.
SCALES = {
    "final_logit_softcapping": 1.5,
    "logits_soft_cap": 1.5,
    "output_logit_soft_cap": 1.5,
    "logit_scale": 0.7,
    "logits_scaling": 1.7,
    "lm_head_multiplier": 0.7,
    "output_multiplier": 0.7,
}
# Sizes that default to `None`, and that some models need all the same.
NEEDED = r"num_key_value_heads|.*routed_experts|num_experts_per_tok|vocab_size"
HYBRID = ["linear_attention", "full_attention"] * 2
MAMBA = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_ssm": 64,
    "mamba_num_heads": 4,
}
MAMBA |= {"mamba_head_dim": 16, "n_mamba_heads": 4, "mamba_headdim": 16}
# What the fields' names do not tell.
SPECIAL = {
    "bailing_hybrid": {"num_group": 1, "n_group": 1, "layer_types": HYBRID},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": HYBRID},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "luke": {"entity_vocab_size": 9},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "perceiver": {
        "d_latents": 32,
        "num_latents": 8,
        "num_self_attends_per_block": 4,
        "max_position_embeddings": LENGTH,
    },
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 4,
        "local_attn_chunk_length": 4,
        # It seeds each dropout from the clock.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {
        "qk_dim_factor": 1.0,
        "hidden_size": 128,
        "embedding_dim": 128,
        "num_blocks": 4,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "hybrid_layer_ids": [1, 3],
    },
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, lists):
    """The arguments for a tiny config like `config`."""
    fields = {}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        size = next((n for p, n in SIZES.items() if re.fullmatch(p, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = type(value)(**shrunk(value, lists))
        elif name in SCALES or name in MAMBA:
            fields[name] = (SCALES | MAMBA)[name]
        elif size is not None and (type(value) is int or "token_id" in name):
            fields[name] = 1 if name == "indexer_kv_heads" else size
        elif value is None and re.fullmatch(NEEDED, name):
            fields[name] = size
        elif lists and isinstance(value, list | tuple) and len(value) == depth:
            fields[name] = [*value[:3], value[-1]]
    return fields


def variants(model_type):
    """Arguments to try in turn."""
    config = transformers.AutoConfig.for_model(model_type)
    for lists in (True, False):
        fields = shrunk(config, lists) | SPECIAL.get(model_type, {})
        for extra in ({}, {"head_dim": 8}, {"num_heads": 4}, {"is_decoder": True}):
            yield fields | extra


def batch(model):
    ids = torch.randint(
        3,
        WORDS - 8,
        (BATCH, LENGTH),
        generator=torch.Generator(torch.get_default_device()).manual_seed(0),
    )
    labels = ids.clone()
    inputs = {
        "input_ids": ids,
        "labels": labels,
        "attention_mask": torch.ones_like(ids),
    }
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.roll(1, 1)
    labels[1, -3:] = -100
    return inputs


def step(model):
    torch.manual_seed(1)
    loss = model(**batch(model)).loss
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(loss.sum(), trained, materialize_grads=True)
    return loss.detach(), torch.cat([g.flatten() for g in gradients]), torch.rand(())


def build(name):
    """A tiny model that trains without revcore, and its step; or `None`."""
    with contextlib.suppress(Exception):
        for fields in variants(CLASSES[name]):
            with contextlib.suppress(Exception):
                config = transformers.AutoConfig.for_model(CLASSES[name], **fields)
                if name.endswith(("CausalLM", "LMHeadModel")) and hasattr(
                    config, "is_decoder"
                ):
                    config.is_decoder = True
                with torch.device("meta"):
                    if getattr(transformers, name)(config).num_parameters() > 3e7:
                        continue
                torch.manual_seed(0)
                model = getattr(transformers, name)(config).float().train()
                step(model)  # Some rebuild their layers at the first call.
                draw = step(model)[2]
                start = {k: x.clone() for k, x in model.named_buffers()}
                want = step(model)
                for key, x in model.named_buffers():
                    x.data = start.get(key, x)
                if want[1].isfinite().all() and want[1].any():
                    return model, (*want[:2], draw if draw == want[2] else None)
    return None


def trial(name, memory=None):
    """What becomes of a class: "tiled", "whole", "refused", "wrong" or "unbuilt"."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (built := build(name)) is None:
            return "unbuilt", ""
        model, (loss, gradient, draw) = built
        try:
            options = {"memory": memory} if memory else {}
            with (
                rc.torch.wrap(model, **options) as handle,
                Logits(WORDS, BATCH * (LENGTH - 4)) as logits,
            ):
                got = step(model)
                about = repr(handle)
        except Exception as error:
            return "refused", f"{type(error).__name__}: {error}"
    errors = [
        (a - b).norm() / b.norm() for a, b in zip(got, (loss, gradient), strict=False)
    ]
    if not max(errors) <= 1e-5 or draw not in (None, got[2]):
        return "wrong", f"{errors}\n{about}"
    return "whole" if logits.were_made or "stack" not in about.split("head")[
        0
    ] else "tiled", about


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=101, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config).train()
