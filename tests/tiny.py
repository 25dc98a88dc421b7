"""Tiny random models with a real byte-level tokenizer. Needs only torch and transformers."""

import copy

import families
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from baton.config import schema

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
VOCABULARY = 384

_BASE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
}
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2}
FAMILIES = families.LANGUAGE_MODELS | {
    "llama": _BASE | {"tie_word_embeddings": True},
    "gpt2": _SMALL | {"num_attention_heads": 4, "max_position_embeddings": 512},
    "gemma2": _BASE
    | {"sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    "granite": _BASE | {"logits_scaling": 3.0},
    "bloom": _SMALL | {"num_attention_heads": 4},  # ALiBi
}
PLAIN = {"bloom"}  # these cannot take a tree mask


def tokenizer(template=TEMPLATE, eos="<|im_end|>"):
    text = (
        "What is the number? The answer is twelve, said the assistant to the user. Hello there, system tool call name"
    )
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    settings = {
        "vocab_size": VOCABULARY,
        "initial_alphabet": alphabet,
        "special_tokens": SPECIAL,
        "show_progress": False,
    }
    bpe.train_from_iterator([text, text.upper()], trainers.BpeTrainer(**settings))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=eos, pad_token=eos, bos_token="<|im_start|>", chat_template=template
    )


def save_model(
    folder, family="llama", seed=0, template=TEMPLATE, eos="<|im_end|>", stops=24, stored="float32", **changes
):
    """`stops` more ids end a reply, so that a random model's replies vary in length. `stored` is the files' dtype."""
    words = tokenizer(template, eos)
    ids = {"eos_token_id": words.eos_token_id, "pad_token_id": None, "bos_token_id": words.bos_token_id}
    settings = (
        ids
        | copy.deepcopy((FAMILIES | families.SIBLINGS).get(family, _BASE))
        | {"vocab_size": len(words), "initializer_range": 0.1}
        | changes
    )
    family = families.model_type(family)
    torch.manual_seed(seed)
    if family in families.TOWERS:
        whole = transformers.AutoConfig.for_model(
            family, text_config=settings, **copy.deepcopy(families.TOWERS[family])
        )
        model = transformers.AutoModelForImageTextToText.from_config(whole, dtype=stored)
    else:
        alone = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(alone, dtype=stored)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):  # at their defaults, a loss would not show
            buffer.add_(0.1 * torch.randn_like(buffer))
    # Sampling defaults that Baton must ignore.
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=2.0)
    model.generation_config.eos_token_id = [words.eos_token_id, *range(150, 150 + stops)]
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def config(model, dtype="float32", **sections):
    """A Config without going through pydantic."""
    kinds = schema.Config.__annotations__
    return schema.Config(
        model=schema.ModelConfig(name=model, dtype=dtype),
        data=schema.DataConfig(train="unused"),
        **{name: kinds[name](**values) for name, values in sections.items()},
    )
