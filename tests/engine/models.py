"""Tiny models that only these tests need."""

import json

from safetensors.torch import load_file, save_file

from tests.support import drafter, tiny

WINDOW = 20
ADAPTED = {"self_attn.q_proj": (tiny.WIDTH, tiny.WIDTH), "mlp.down_proj": (tiny.WIDTH, tiny.MLP)}


def save(path, name, weights):
    save_file(weights, path / name, {"format": "pt"})


def serve_as(path, architecture):
    """vLLM goes by the architecture, and transformers by the model type."""
    tiny.change_config(path, architectures=[architecture])


def write_sliding(path, kind):
    layers = ["sliding_attention", "full_attention"] * (tiny.LAYERS // 2)
    tiny.write_target(path, kind, head_dim=tiny.HEAD, sliding_window=WINDOW, layer_types=layers)
    serve_as(path, "LlamaForCausalLM")


def sliding_target():
    return tiny.written(write_sliding, "ministral", {})


def sliding_drafter():
    layers = ["sliding_attention", "full_attention"]
    return drafter("dflash", use_sliding_window=True, sliding_window=WINDOW, layer_types=layers)


def write_eagle(path, kind):
    config = tiny.DRAFTER | dict(
        architectures=["LlamaForCausalLM"], model_type="llama", num_hidden_layers=1
    )
    shapes = tiny.layer_shapes("layers.0", config, tiny.WIDTH, {})
    del shapes["layers.0.input_layernorm"]
    save(path, "model.safetensors", tiny.drawn(kind, shapes | {"fc": (tiny.WIDTH, 2 * tiny.WIDTH)}))
    (path / "config.json").write_text(json.dumps(config))


def eagle():
    """The first EAGLE, which reads the last hidden state and shares the target's head."""
    return tiny.written(write_eagle, "eagle", {})


def write_dflash2(path, kind):
    taps, group = 2, 16
    own = dict(conv_kernel_size=taps, conv_group_size=group, selector_rank=8, selector_top_k=4)
    config = dict(architectures=["DFlash2DraftModel"], dflash_config=tiny.BLOCK_INPUTS | own)
    tiny.write_drafter(path, "dflash", is_causal=False, **config)
    convs = [f"layers.{i}.{part}_conv" for i in range(2) for part in ("attention", "mlp")]
    shapes = {f"{c}.kernel_projection": (2 * taps * tiny.WIDTH // group, tiny.WIDTH) for c in convs}
    weights = tiny.drawn(kind, shapes | {"candidate_selector.hidden_projection": (8, tiny.WIDTH)})
    with tiny.seeded(kind, 1):
        weights |= {f"{c}.base_kernel": tiny.draw(c, (2, taps, tiny.WIDTH)) for c in convs}
        for name in ("predecessor_codebook", "successor_codebook"):
            weights[f"candidate_selector.{name}"] = tiny.draw(name, (tiny.VOCAB, 8)) / 10
    tiny.add_weights(path, weights)


def dflash2():
    """A family that only vLLM has a speculator for."""
    return tiny.written(write_dflash2, "dflash2", {})


def write_mimo(path, kind):
    tiny.write_target(path, "qwen2", num_nextn_predict_layers=1)
    layer, width = "model.mtp_layers.0", tiny.WIDTH
    norms = {f"{name}_layernorm": (width,) for name in ("token", "hidden", "final")}
    shapes = tiny.layer_shapes(layer, tiny.DRAFTER, width, norms)
    weights = tiny.drawn(kind, shapes | {f"{layer}.input_proj": (width, 2 * width)})
    for name in (f"{layer}.self_attn.{x}_proj" for x in "qkv"):
        weights[f"{name}.bias"] = weights[f"{name}.weight"][:, 0].clone()
    tiny.add_weights(path, weights)
    serve_as(path, "MiMoForCausalLM")


def mimo():
    """Qwen2 with an MTP layer in its weights, which transformers ignores."""
    return tiny.written(write_mimo, "mimo", {})


def adapter_weights():
    rank, shapes = 8, {}
    for layer in range(tiny.LAYERS):
        for module, (outputs, inputs) in ADAPTED.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            shapes |= {f"{name}.lora_A": (rank, inputs), f"{name}.lora_B": (outputs, rank)}
    return {name: weight / 2 for name, weight in tiny.drawn("adapter", shapes).items()}


def write_adapter(path, kind):
    modules = [module.split(".")[1] for module in ADAPTED]
    config = dict(peft_type="LORA", r=8, lora_alpha=8, target_modules=modules)
    (path / "adapter_config.json").write_text(json.dumps(config))
    save(path, "adapter_model.safetensors", adapter_weights())


def adapter():
    return tiny.written(write_adapter, "adapter", {})


def write_merged(path, kind):
    tiny.write_target(path, "qwen3")
    weights, low_rank = load_file(path / "model.safetensors"), adapter_weights()
    for name, down in low_rank.items():
        if "lora_A" in name:
            module = name.removeprefix("base_model.model.").replace(".lora_A", "")
            weights[module] = weights[module] + low_rank[name.replace("lora_A", "lora_B")] @ down
    save(path, "model.safetensors", weights)


def merged():
    """The default target with `adapter` added to its weights."""
    return tiny.written(write_merged, "merged", {})
