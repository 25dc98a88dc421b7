"""vLLM brings mistral-common with it, which changes the tokenizer that transformers loads for Mistral's models."""

import shutil
from pathlib import Path

import pytest
import tiny
import transformers

from baton.config.schema import ModelConfig
from baton.models.text.chat import ChatFormat


def test_a_checkpoint_with_mistrals_own_tokenizer_file_keeps_its_chat_template(tmp_path):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    shutil.copy(max(data.glob("tekken*.json")), tmp_path / "tekken.json")
    tiny.tokenizer().save_pretrained(tmp_path)
    transformers.AutoConfig.for_model("mistral3").save_pretrained(tmp_path)
    chat = ChatFormat(ModelConfig(name=str(tmp_path)))
    assert chat.render([{"role": "user", "content": "Hi"}], reply=False) == "<|im_start|>user\nHi<|im_end|>\n"
