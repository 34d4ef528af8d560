"""Tiny hybrids beyond LFM2's text models."""

import re

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.reference import TOLERANCE, assert_logprobs

IMAGE_TOKENS = ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]


def gated_delta_net():
    return tiny.target(
        "qwen3_5_text",
        head_dim=tiny.HEAD,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
    )


def mamba2():
    return tiny.target(
        "nemotron_h",
        head_dim=tiny.HEAD,
        hybrid_override_pattern="M*M-",
        mamba_num_heads=2,
        mamba_head_dim=32,
        ssm_state_size=16,
        n_groups=1,
        chunk_size=16,
        expand=1,
    )


def write_lfm2_vl(path, kind):
    import transformers

    tiny.write_tokenizer(path)
    names = ("image_token", "image_start_token", "image_end_token", "image_thumbnail")
    special = dict(zip(names, IMAGE_TOKENS, strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, extra_special_tokens=special)
    sizes = dict(encoder_patch_size=4, min_image_tokens=4, max_image_tokens=16, tile_size=32)
    images = transformers.Lfm2VlImageProcessor(do_image_splitting=False, **sizes)
    transformers.Lfm2VlProcessor(images, tokenizer).save_pretrained(path)

    text = tiny.TARGET | tiny.TARGETS["lfm2"] | dict(vocab_size=len(tokenizer))
    vision = dict(hidden_size=32, intermediate_size=32, num_attention_heads=1, num_hidden_layers=1)
    config = transformers.Lfm2VlConfig(
        text_config=text | dict(architectures=["Lfm2ForCausalLM"]),
        vision_config=vision | dict(patch_size=4, num_patches=16, vision_use_head=False),
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=32,
        **sizes,
    )
    model = transformers.Lfm2VlForConditionalGeneration(config)
    with tiny.seeded(kind, 0):
        for name, parameter in model.named_parameters():
            name = "lm_head.weight" if "embed_tokens" in name else name
            parameter.data = tiny.draw(name, parameter.shape)
    model.save_pretrained(path)
    # Published checkpoints, and so vLLM, have one more level in the vision tower's names.
    weights = load_file(path / "model.safetensors")
    weights = {
        re.sub(r"(?<=tower\.)(?!vision_model)", "vision_model.", k): v for k, v in weights.items()
    }
    save_file(weights, path / "model.safetensors", {"format": "pt"})


def lfm2_vl():
    return tiny.written(write_lfm2_vl, "lfm2_vl", {})


@torch.no_grad()
def assert_sees_image(output, text, image):
    """As `assert_matches_transformers`, for a prompt to `lfm2_vl()`."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    inputs = AutoProcessor.from_pretrained(lfm2_vl())(
        images=[image], text=text, return_tensors="pt"
    )
    prompt, answer = inputs.pop("input_ids")[0].tolist(), output.outputs[0]
    assert prompt == output.prompt_token_ids
    del inputs["attention_mask"]
    model = AutoModelForImageTextToText.from_pretrained(lfm2_vl(), dtype=torch.float32)
    logits = model(torch.tensor([prompt + list(answer.token_ids)]), **inputs).logits
    rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert list(answer.token_ids) == rows.argmax(-1).tolist()
    for index, (logprobs, row) in enumerate(zip(answer.logprobs, rows, strict=True)):
        assert_logprobs(logprobs, row, TOLERANCE, f"token {index}")
