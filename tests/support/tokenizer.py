"""A byte-level BPE tokenizer of 128 tokens, which covers printable ASCII and the newline."""

import string

SPECIAL = ["<pad>", "<s>", "</s>", "<mask>"]
FIRST = 'ĠĊ{}":ab'  # byte-level spellings of space and newline; "a" and "b" get ids 10 and 11
PAIRS = ['{"', '":', '",', '"}', *(f"Ġ{letter}" for letter in "cdefghijklmnopqrstuvwxyz")]
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def write_tokenizer(path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    characters = FIRST + string.ascii_letters + string.digits + string.punctuation
    vocabulary = {
        token: i for i, token in enumerate(dict.fromkeys([*SPECIAL, *characters, *PAIRS]))
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in PAIRS]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    names = ("pad_token", "bos_token", "eos_token", "mask_token")
    special = dict(zip(names, SPECIAL, strict=True))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special
    ).save_pretrained(path)
