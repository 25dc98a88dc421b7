"""Losses written from their definitions, for plain transformers in float64. Nothing here imports Baton."""

import reference
import torch
import transformers


def reply_logprobs(model, prompt, reply):
    """From the text alone: the reply and the token that ends it, in the tiny models' chat format."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    context = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    return reference.logprobs(model, context + tokenizer.encode(f"{reply}<|im_end|>"))[len(context) - 1 :]


def cross_entropy(logprobs):
    return -torch.cat(logprobs).mean()


def assert_exported(model, folder):
    exported = reference.load(folder).state_dict()
    assert reference.largest_difference(exported, reference.load(model.name_or_path).state_dict()) > 1e-3
    assert reference.largest_difference(exported, model.state_dict()) < 1e-5


def episodes(run, step):
    return reference.records(f"{run}/episodes/{step:06d}.jsonl")
