"""Penalties and the rules that name tokens, in plain torch, as vLLM documents them."""

import torch


def steered(
    logits,
    prompt,
    output,
    *,
    allowed_token_ids=None,
    logit_bias=None,
    min_tokens=0,
    stop_token_ids=(),
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    bad_word_ids=(),
    **others,
):
    """The logits of the token after `prompt` and `output`, before the temperature."""
    ids, logits, output = torch.arange(len(logits)), logits.float().cpu().clone(), list(output)
    if allowed_token_ids:
        logits[~torch.isin(ids, torch.tensor(allowed_token_ids))] = -torch.inf
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    if len(output) < min_tokens:
        logits[list(stop_token_ids)] = -torch.inf

    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(logits))
    seen = torch.isin(ids, torch.tensor([*prompt, *output]))
    penalised = torch.where(logits > 0, logits / repetition_penalty, logits * repetition_penalty)
    logits = torch.where(seen, penalised, logits)
    logits -= frequency_penalty * counts + presence_penalty * (counts > 0)

    for *lead, last in bad_word_ids:
        if len(lead) <= len(output) and output[len(output) - len(lead) :] == lead:
            logits[last] = -torch.inf
    return logits
