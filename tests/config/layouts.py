"""One set of weights for each family, saved the way each publisher would."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

TAPS = [0, 2]  # two, and not the defaults, so that reading them wrongly shows
THETA = 500.0
BACKBONE = tiny.DRAFTER | dict(rope_theta=THETA)
BLOCK = BACKBONE | dict(model_type="qwen3", num_hidden_layers=2, layer_types=["full_attention"] * 2)
INPUTS = dict(target_layer_ids=TAPS, mask_token_id=tiny.MASK)
MARKOV = dict(markov_rank=tiny.RANK, markov_head_type="vanilla", enable_confidence_head=True)
AUX = [tap + 1 for tap in TAPS]
LEAKED_ROPE = dict(rope_type="default", rope_theta=THETA, partial_rotary_factor=0.25)


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def speculators(kind, backbone, drafts, **keys):
    return dict(
        architectures=[{"eagle3": "Eagle3DraftModel"}.get(kind, "DFlashDraftModel")],
        speculators_model_type=kind,
        speculators_config=dict(
            algorithm=kind,
            proposal_methods=[dict(proposal_type="greedy", speculative_tokens=drafts)],
            verifier=dict(name_or_path="example/target"),
        ),
        transformer_layer_config=backbone,
        draft_vocab_size=tiny.VOCAB,
        target_hidden_size=None,
        **keys,
    )


def speculators_block(kind, drafts, **keys):
    backbone = without(BLOCK, "rope_theta") | dict(model_type="llama", rope_parameters=LEAKED_ROPE)
    inputs = dict(aux_hidden_state_layer_ids=AUX, mask_token_id=tiny.MASK, block_size=4)
    inputs |= dict(sliding_window_non_causal=False)
    return speculators(kind, backbone, drafts, **inputs | keys)


DEEPSPEC = without(BLOCK, "rope_theta") | INPUTS | dict(rope_parameters=LEAKED_ROPE)
DEEPSPEC |= dict(architectures=["Qwen3DSparkModel"], block_size=4, num_target_layers=tiny.LAYERS)
ZLAB = BLOCK | dict(architectures=["DFlashDraftModel"])
EAGLE3 = BACKBONE | dict(model_type="llama", num_hidden_layers=1, draft_vocab_size=tiny.VOCAB)

# By the drafter that they hold. The first of each is one that stock vLLM reads correctly.
LAYOUTS = {
    "dflash": {
        "z-lab": ZLAB | dict(block_size=4, dflash_config=INPUTS),
        "z-lab, nested block": ZLAB | dict(dflash_config=INPUTS | dict(block_size=4)),
        "speculators": speculators_block("dflash", 3),
        "automodel": ZLAB
        | dict(architectures=["Qwen3DFlashDraftModel"], block_size=4, dflash_config=INPUTS),
        "layer_ids": ZLAB
        | dict(block_size=4, dflash_config=dict(layer_ids=AUX, mask_token_id=tiny.MASK)),
    },
    "anchored dflash": {
        "z-lab": ZLAB | dict(block_size=4, dflash_config=INPUTS | dict(sample_from_anchor=True)),
        "deepspec": DEEPSPEC | dict(markov_rank=0, enable_confidence_head=False),
    },
    "dspark": {
        "deepspec": without(DEEPSPEC, "rope_parameters")
        | MARKOV
        | dict(rope_theta=THETA, confidence_head_with_markov=True),
        "deepspec, rope copied from the target": DEEPSPEC | MARKOV,
        "specforge": BLOCK
        | dict(
            architectures=["DSparkDraftModel"],
            block_size=4,
            dflash_config=INPUTS | MARKOV | dict(projector_type="dspark", attention_mode="gqa"),
        ),
        "liquid": without(BLOCK, "hidden_act", "max_position_embeddings")
        | MARKOV
        | dict(
            architectures=["Lfm2DSparkDraftModel"],
            block_size=4,
            dflash_config=INPUTS | dict(num_target_layers=tiny.LAYERS),
            rope_is_neox_style=False,
        ),
        "speculators": speculators_block("dspark", 4, **MARKOV),
    },
    "eagle3": {
        "root ids": EAGLE3
        | dict(
            architectures=["LlamaForCausalLMEagle3"],
            eagle_aux_hidden_state_layer_ids=AUX,
            num_aux_hidden_states=len(AUX),
        ),
        "layer_ids": EAGLE3
        | dict(architectures=["LlamaForCausalLMEagle3"], eagle_config=dict(layer_ids=AUX)),
        "specforge, pickled": EAGLE3
        | dict(
            architectures=["LlamaForCausalLM"],
            eagle_config=dict(eagle_aux_hidden_state_layer_ids=TAPS),
        ),
        "speculators": speculators(
            "eagle3",
            without(EAGLE3, "draft_vocab_size"),
            3,
            eagle_aux_hidden_state_layer_ids=AUX,
            norm_before_residual=False,
        ),
    },
    "qwen3 eagle3": {
        "root ids": EAGLE3
        | dict(
            architectures=["Eagle3Qwen3ForCausalLM"],
            model_type="qwen3",
            eagle_aux_hidden_state_layer_ids=AUX,
        ),
        "deepspec": without(EAGLE3, "draft_vocab_size")
        | dict(architectures=["Qwen3Eagle3Model"], model_type="qwen3", target_layer_ids=TAPS),
    },
}
CASES = [(kind, name) for kind, layouts in LAYOUTS.items() for name in layouts]


def weights_of(kind):
    family = kind.split()[-1]
    taps = {
        "dflash": dict(dflash_config=INPUTS),
        "dspark": INPUTS,
        "eagle3": dict(eagle_aux_hidden_state_layer_ids=AUX),
    }
    weights = load_file(tiny.drafter(family, **taps[family]) / "model.safetensors")
    if kind == "qwen3 eagle3":
        weights = {name.replace("midlayer", "layers.0"): w for name, w in weights.items()}
        norm = torch.linspace(0.5, 1.5, tiny.HEAD)
        weights |= {f"layers.0.self_attn.{x}_norm.weight": norm.clone() for x in "qk"}
    return weights


def with_head(weights, head):
    """Adds the projection of a `gated` or `rnn` Markov head."""
    name, rows, columns = {
        "gated": ("gate_proj", tiny.RANK, tiny.WIDTH + tiny.RANK),
        "rnn": ("joint_proj", 3 * tiny.RANK, tiny.WIDTH + 2 * tiny.RANK),
    }[head]
    draw = torch.Generator().manual_seed(0)
    return weights | {
        f"markov_head.{name}.weight": torch.randn(rows, columns, generator=draw) / 4,
        f"markov_head.{name}.bias": torch.randn(rows, generator=draw),
    }


def shapes_of(weights):
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def interleave(weights):
    """The same attention under GPT-J's rotary layout, which pairs neighbours instead of halves."""
    order = torch.arange(tiny.HEAD).view(2, -1).T.flatten()
    rotated = ("q_proj", "k_proj", "q_norm", "k_norm")
    return {
        name: w.unflatten(0, (-1, tiny.HEAD))[:, order].flatten(0, 1).contiguous()
        if name.split(".")[-2] in rotated
        else w
        for name, w in weights.items()
    }


def save(path, config, weights=None, pickled=False):
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(weights, path / "pytorch_model.bin")
    elif weights:
        save_file(weights, path / "model.safetensors", {"format": "pt"})
    return str(path)


def write(path, kind, name):
    weights = weights_of(kind)
    weights = interleave(weights) if name == "liquid" else weights
    return save(path, LAYOUTS[kind][name], weights, pickled="pickled" in name)


def mistral_eagle(path):
    """An EAGLE head in Mistral's own format, with two layers."""
    path.mkdir(parents=True, exist_ok=True)
    width, head, mlp = tiny.WIDTH, tiny.HEAD, tiny.MLP
    params = dict(dim=width, n_layers=2, head_dim=head, hidden_dim=mlp, n_heads=2, n_kv_heads=1)
    params |= dict(
        rope_theta=1e4, norm_eps=1e-6, vocab_size=tiny.VOCAB, max_position_embeddings=512
    )
    (path / "params.json").write_text(json.dumps(params))
    layer = {f"attention.w{x}": (width if x in "qo" else head, width) for x in "qkvo"}
    layer |= {f"feed_forward.w{i}": (mlp, width) for i in (1, 3)}
    layer |= {"feed_forward.w2": (width, mlp), "attention_norm": (width,), "ffn_norm": (width,)}
    shapes = {f"layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"eagle_linear": (width, 2 * width), "norm": (width,)}
    save_file(tiny.drawn("mistral", shapes), path / "consolidated.safetensors")
    return str(path)


def inspect_models_in_process():
    """vLLM imports itself afresh in a subprocess for each model class that it has not seen."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
