"""Tiny random targets and drafters.

Every output head favours the same two tokens, so a random drafter is right about half of the
time and each acceptance length occurs. Compare logprobs too: two tokens hide small errors.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tokenizer import write_tokenizer

VOCAB, WIDTH, HEAD, MLP, RANK, LAYERS = 128, 64, 32, 96, 8, 4
TAPS, EOS, MASK, LIVE = [0, 1, 2], 2, 3, [10, 11]
SHAPE = dict(
    vocab_size=VOCAB,
    hidden_size=WIDTH,
    intermediate_size=MLP,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=512,
    tie_word_embeddings=False,
)
TARGET = SHAPE | dict(num_hidden_layers=LAYERS, pad_token_id=0, bos_token_id=1, eos_token_id=EOS)
HYBRID = dict(
    layer_types=["conv", "full_attention", "conv", "conv"],
    conv_L_cache=3,
    tie_word_embeddings=True,  # vLLM ties LFM2's head whatever the config says
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
TARGETS = {
    "qwen3": dict(head_dim=HEAD),
    "llama": dict(head_dim=HEAD),
    "lfm2": HYBRID | dict(block_auto_adjust_ff_dim=False, block_dim=WIDTH, conv_dim=WIDTH),
    "lfm2_moe": HYBRID | EXPERTS | dict(num_dense_layers=2),
}
DRAFTER = SHAPE | dict(
    head_dim=HEAD, hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e4, dtype="float32"
)
BLOCK = dict(model_type="qwen3", num_hidden_layers=2, num_target_layers=LAYERS, block_size=4)
BLOCK_INPUTS = dict(target_layer_ids=TAPS, mask_token_id=MASK)
DRAFTERS = {
    "dflash": BLOCK | dict(architectures=["DFlashDraftModel"], dflash_config=BLOCK_INPUTS),
    "dspark": dict(
        **BLOCK,
        **BLOCK_INPUTS,
        architectures=["Qwen3DSparkModel"],
        markov_rank=RANK,
        markov_head_type="vanilla",
        enable_confidence_head=True,
        confidence_head_with_markov=True,
    ),
    "eagle3": dict(
        architectures=["LlamaForCausalLMEagle3"],
        model_type="llama",
        num_hidden_layers=1,
        eagle_aux_hidden_state_layer_ids=[tap + 1 for tap in TAPS],
    ),
}


def draw(name, shape):
    """Random weights that bfloat16 holds exactly, so that a GPU runs the reference's model."""
    if name == "lm_head.weight":
        weight, row = torch.randn(shape) / 200, torch.randn(shape[1]) / 4
        weight[LIVE] = torch.stack([row, -row])
    elif "embedding_norm" in name:  # mixed signs, or a tied head would just repeat its input
        weight = torch.randn(shape)
    elif "norm" in name:
        weight = 1 + torch.randn(shape) / 10
    elif "markov_w2" in name:  # a small bias, which leaves the favoured tokens on top
        weight = torch.randn(shape) / 100
    else:
        weight = torch.randn(shape) * (1 if "embed" in name else 1.5 * shape[-1] ** -0.5)
    return weight.bfloat16().float()


@contextlib.contextmanager
def seeded(kind, seed):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(kind.encode()) + seed)
        yield


def write_target(path, kind, seed=0, **overrides):
    """`kind` is any `model_type` of transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **TARGET | TARGETS.get(kind, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with seeded(kind, seed):
        for name, parameter in model.named_parameters():
            tied = config.tie_word_embeddings and "embed_tokens" in name
            parameter.data = draw("lm_head.weight" if tied else name, parameter.shape)
    model.save_pretrained(path)
    write_tokenizer(path)


def layer_shapes(prefix, config, inputs, norms):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    shapes = {f"self_attn.{x}_proj": (keys, inputs) for x in "kv"}
    shapes |= {"self_attn.q_proj": (queries, inputs), "self_attn.o_proj": (width, queries)}
    shapes |= {f"mlp.{x}_proj": (mlp, width) for x in ("gate", "up")}
    shapes |= {"mlp.down_proj": (width, mlp)}
    shapes |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)} | norms
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def drafter_shapes(kind, config):
    width = config["hidden_size"]
    if kind == "eagle3":
        taps = config["eagle_aux_hidden_state_layer_ids"]
        shapes = layer_shapes("midlayer", config, 2 * width, {"hidden_norm": (width,)})
        shapes["lm_head"] = (config["draft_vocab_size"], width)
    else:
        taps = config.get("dflash_config", config)["target_layer_ids"]
        shapes = {"hidden_norm": (width,)}
        norms = {f"self_attn.{x}_norm": (config["head_dim"],) for x in "qk"}
        for i in range(config["num_hidden_layers"]):
            shapes |= layer_shapes(f"layers.{i}", config, width, norms)
    if kind == "dspark":
        rank = config["markov_rank"]
        shapes |= {f"markov_head.markov_w{i}": (config["vocab_size"], rank) for i in (1, 2)}
        if config["enable_confidence_head"]:
            inputs = width + rank * config["confidence_head_with_markov"]
            shapes["confidence_head.proj"] = (1, inputs)
    return shapes | {"fc": (width, len(taps) * width), "norm": (width,)}


def write_drafter(path, kind, seed=0, **overrides):
    """The weights' shapes follow the config."""
    config = DRAFTER | DRAFTERS[kind] | overrides
    if kind == "eagle3":
        config.setdefault("draft_vocab_size", config["vocab_size"])
    else:
        config.setdefault("layer_types", ["full_attention"] * config["num_hidden_layers"])
    shapes = {f"{name}.weight": shape for name, shape in drafter_shapes(kind, config).items()}
    with seeded(kind, seed):
        weights = {name: draw(name, shape) for name, shape in shapes.items()}
    if "confidence_head.proj.weight" in weights:
        weights["confidence_head.proj.bias"] = torch.ones(1)
    if kind == "eagle3" and (kept := config["draft_vocab_size"]) < config["vocab_size"]:
        # Draft ids past the favoured ones stand for the last ids of the target.
        weights["d2t"] = (torch.arange(kept) > max(LIVE)) * (config["vocab_size"] - kept)
    path.mkdir(parents=True, exist_ok=True)
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(config, indent=2))


def drawn(kind, shapes):
    with seeded(kind, 0):
        return {f"{name}.weight": draw(name, shape) for name, shape in shapes.items()}


def add_weights(path, weights):
    file = path / "model.safetensors"
    save_file(load_file(file) | weights, file, {"format": "pt"})


def change_config(path, **changes):
    file = path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def written(write, kind, overrides):
    root = Path(os.environ["DFLASH_TEST_MODELS"])
    # vLLM guesses the method from words in a drafter's path, so the name holds none.
    path = root / hashlib.sha1(repr((kind, sorted(overrides.items()))).encode()).hexdigest()[:12]
    if not path.exists():
        draft = Path(tempfile.mkdtemp(dir=root))
        write(draft, kind, **overrides)
        with contextlib.suppress(OSError):  # another process wrote the same model first
            draft.rename(path)
    return path


def target(kind="qwen3", **overrides):
    return written(write_target, kind, overrides)


def drafter(kind="dspark", **overrides):
    return written(write_drafter, kind, overrides)


def locate(model):
    """The folder of a default model's name; anything else is already a location."""
    return target(model) if model in TARGETS else drafter(model) if model in DRAFTERS else model
