"""Real chat templates, as the trl package ships them, on a tiny tokenizer that has each one's special tokens."""

import functools
import importlib.util
import re
import tempfile
from pathlib import Path

import tiny
import transformers

from baton.config.schema import ModelConfig
from baton.models.text.chat import ChatFormat

# For each family: trl's templates, by the models that have them. trl has none for a family that is left out.
TEMPLATES = {
    "qwen3": {"": "qwen3"},
    "olmo3": {"": "olmo3_instruct"},
    "phi3": {"Phi-4-mini": "phi4_mini", "Phi-3": "phi3"},
    "qwen3_moe": {"Qwen3": "qwen3", "Qwen3-Coder": "qwen3_coder"},
    "deepseek_v3": {"V3": "deepseekv3_v3", "V3.1": "deepseekv3_v5"},
    "glm4_moe": {"": "glm4moe"},
    "gemma3": {"": "gemma3"},
    "gemma4": {"": "gemma4"},
    "qwen3_5": {"": "qwen3_5_think"},
    "qwen3_next": {"Qwen3-Next": "qwen3_instruct_2507", "Qwen3-Coder-Next": "qwen3_coder_next"},
    "lfm2": {"": "lfm2_v2"},
    "gpt_oss": {"": "gptoss"},
    "mistral3": {"": "mistral_medium_3_5"},
}
# By the start of a template's name: the stop tokens that its model declares. Those that end only calls are left out.
_ENDS = {
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma4": ["<eos>", "<turn|>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>"],
    "gptoss": ["<|return|>"],
    "llama3": ["<|eot_id|>"],
    "mistral": ["</s>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
_SPECIAL = r"""<\|[\w"/]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\uff5c[\w▁]+\uff5c>"""


def source(name):
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def chat_format(name, tool_parser="builtin", template=None, **template_kwargs):
    """`template` is used in place of trl's, with the stop tokens that go with `name`."""
    template = template or source(name)
    ends = next(ends for start, ends in _ENDS.items() if name.startswith(start))
    words = tiny.tokenizer(template)
    words.add_tokens(sorted({*ends, *re.findall(_SPECIAL, template)}), special_tokens=True)
    words.eos_token = ends[0]
    stop_ids = words.convert_tokens_to_ids(ends)
    with tempfile.TemporaryDirectory() as folder:
        words.save_pretrained(folder)
        config = transformers.LlamaConfig(vocab_size=len(words), eos_token_id=stop_ids, max_position_embeddings=16384)
        config.save_pretrained(folder)
        return ChatFormat(ModelConfig(name=folder, tool_parser=tool_parser), template_kwargs)


def tool_form(family):
    """The form that Baton chooses for the family's templates, as a cell of a Markdown table."""
    if family not in TEMPLATES:
        return "not checked: trl has no template"
    cells = []
    for models, name in TEMPLATES[family].items():
        tools = chat_format(name).tools
        remarks = [models, "" if tools.is_own else "asked for in the prompt"]
        remark = ", ".join(filter(None, remarks))
        cells.append(f"`{tools.name}` ({remark})" if remark else f"`{tools.name}`")
    return "; ".join(cells)
