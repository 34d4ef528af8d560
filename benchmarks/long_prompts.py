"""Print long prompts as JSONL: each is a question that follows many others, given as background."""

import argparse
import json
import random
from pathlib import Path

from transformers import AutoTokenizer

from vllm_dflash.bench.prompts import read_prompts

TEMPLATE = "Here are some earlier questions.\n\n{}\n\nNow answer only this one.\n\n{}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="the model whose tokenizer measures the length")
    parser.add_argument("prompts", type=Path, nargs="?", help="default: the built-in set")
    parser.add_argument("--tokens", type=int, default=7000)
    parser.add_argument("--count", type=int, default=24)
    args = parser.parse_args()
    try:
        texts = [p.prompt for p in read_prompts(args.prompts) if p.prompt]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(set(texts)) < 2:
        parser.error("need at least two different prompts given as text")
    tokenizer, rng = AutoTokenizer.from_pretrained(args.target), random.Random(0)
    tokens = {text: tokenizer.encode(text + "\n\n", add_special_tokens=False) for text in texts}
    for number in range(args.count):
        question = texts[number % len(texts)]
        room = max(0, args.tokens - len(tokenizer.encode(TEMPLATE.format("", question))))
        others = [text for text in texts if text != question]
        background: list[int] = []
        while len(background) < room:
            rng.shuffle(others)
            background += [token for text in others for token in tokens[text]]
        prompt = TEMPLATE.format(tokenizer.decode(background[:room]).strip(), question)
        print(json.dumps({"prompt": prompt}))


if __name__ == "__main__":
    main()
