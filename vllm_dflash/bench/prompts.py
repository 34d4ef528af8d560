"""Read a prompts file, and turn its prompts into tokens."""

import json
from pathlib import Path
from typing import Any

import msgspec

from vllm_dflash.bench.builtin_prompts import PROMPTS

KEYS = ("prompt", "messages", "prompt_token_ids")


class Prompt(msgspec.Struct):
    place: str = ""  # for error messages
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None


def read_prompts(path: Path | None) -> list[Prompt]:
    """One prompt a line: a JSON object in `.jsonl` and `.json` files, else the line's text."""
    if path is None:
        return [Prompt(f"built-in prompt {n}", text) for n, text in enumerate(PROMPTS, 1)]
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    prompts = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = f"{path}, line {number}"
        if "\0" in line:
            raise ValueError(f"{place}: holds a NUL character; save the file as UTF-8")
        if not is_json and line.startswith('{"'):
            raise ValueError(f"{place}: looks like JSON; name the file *.jsonl")
        if line:
            prompts.append(_parse(line, place) if is_json else Prompt(place, line))
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _parse(line: str, place: str) -> Prompt:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}"
        raise ValueError(f"{place}: expected one JSON object a line ({cause})") from None
    given = {key: row[key] for key in KEYS if isinstance(row, dict) and row.get(key) is not None}
    if len(given) != 1:
        raise ValueError(f"{place}: expected an object with exactly one of {', '.join(KEYS)}")
    ((key, value),) = given.items()
    try:
        prompt = msgspec.convert({"place": place, key: value}, Prompt)
    except msgspec.ValidationError as error:
        raise ValueError(f"{place}: {error}") from None
    if not (value.strip() if key == "prompt" else value):
        raise ValueError(f"{place}: {key} is empty")
    if not all({"role", "content"} <= message.keys() for message in prompt.messages or ()):
        raise ValueError(f"{place}: each message needs a role and a content")
    return prompt


def tokenize(prompt: Prompt, tokenizer: Any, max_tokens: int, max_model_len: int) -> list[int]:
    try:
        tokens = prompt.prompt_token_ids or _encode(prompt, tokenizer)
    except Exception as error:  # chat templates raise what they like
        raise ValueError(f"{prompt.place}: cannot be tokenized: {error}") from None
    if len(tokens) + max_tokens > max_model_len:
        raise ValueError(
            f"{prompt.place}: {len(tokens)} prompt tokens and --max-tokens {max_tokens} exceed the "
            f"model's length of {max_model_len}; shorten the prompt or lower --max-tokens"
        )
    return tokens


def _encode(prompt: Prompt, tokenizer: Any) -> list[int]:
    if tokenizer is None:
        raise ValueError("with skip_tokenizer_init, give prompt_token_ids")
    if prompt.messages is None and not getattr(tokenizer, "chat_template", True):
        return list(tokenizer.encode(prompt.prompt))  # a base model
    chat = prompt.messages or [{"role": "user", "content": prompt.prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
