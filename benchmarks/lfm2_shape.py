"""Write the configs of a target shaped like LFM2.5-2.6B and of a block-9 drafter for it.

They go to OUT/target and OUT/drafter, the drafter in Liquid's layout. There are no weights: load
both with `load_format="dummy"`, and time steps, not tokens, as acceptance means nothing here.
"""

import argparse
import json
import shutil
from pathlib import Path

LAYERS, ATTENTION_LAYERS = 30, (2, 5, 9, 13, 17, 21, 24, 27)
SHARED = {
    "dtype": "bfloat16",
    "vocab_size": 128000,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e7,
}
TARGET = SHARED | {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "num_hidden_layers": LAYERS,
    "layer_types": ["full_attention" if i in ATTENTION_LAYERS else "conv" for i in range(LAYERS)],
    "intermediate_size": 10752,
    "block_auto_adjust_ff_dim": False,
    "block_dim": 2048,
    "conv_dim": 2048,
    "conv_L_cache": 3,
    "conv_bias": False,
    "tie_word_embeddings": True,
}
DRAFTER = SHARED | {
    "architectures": ["Lfm2DSparkDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 5,
    "layer_types": ["full_attention"] * 5,
    "head_dim": 64,
    "intermediate_size": 6144,
    "rms_norm_eps": 1e-5,
    "rope_is_neox_style": False,
    "block_size": 9,
    "dflash_config": {
        "mask_token_id": 125017,
        "target_layer_ids": [2, 9, 17, 21, 27],
        "num_target_layers": LAYERS,
    },
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--tokenizer",
        type=Path,
        help="a model folder whose tokenizer the target borrows; without one, start the engine "
        "with skip_tokenizer_init",
    )
    args = parser.parse_args()
    if args.tokenizer and not (args.tokenizer / "tokenizer.json").is_file():
        parser.error(f"{args.tokenizer} has no tokenizer.json")
    for name, config in ("target", TARGET), ("drafter", DRAFTER):
        (args.out / name).mkdir(parents=True, exist_ok=True)
        (args.out / name / "config.json").write_text(json.dumps(config, indent=2))
    for file in args.tokenizer.glob("tokenizer*.json") if args.tokenizer else ():
        shutil.copyfile(file, args.out / "target" / file.name)


if __name__ == "__main__":
    main()
