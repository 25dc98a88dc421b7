"""The compiled product for decoding."""

import random
import shutil

import pytest
import torch

from baton.models import few_rows
from baton.models.cpu_linear import inference_linear

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and torch.backends.cpu.get_cpu_capability().startswith("AVX")), reason="needs cc and AVX2"
)


@pytest.fixture
def uncompiled():
    few_rows._compile.cache_clear(), few_rows._library.cache_clear()
    yield
    few_rows._compile.cache_clear(), few_rows._library.cache_clear()


@pytest.mark.parametrize("flags", [[], ["-mno-avx512f"]], ids=["this processor", "AVX2"])
def test_products_of_any_shape_are_those_of_float64_and_a_row_does_not_depend_on_its_batch(
    uncompiled, monkeypatch, flags
):
    monkeypatch.setattr(few_rows, "_FLAGS", few_rows._FLAGS + flags)
    monkeypatch.setattr(few_rows, "_LEAST_WEIGHTS", 0)
    rng = random.Random(0)
    dtypes = [torch.float32, torch.bfloat16] if few_rows._compile().suits_bfloat16() else [torch.float32]
    for count in range(1, 70):
        dtype, inputs, outputs = rng.choice(dtypes), 2 * rng.randint(1, 50), rng.randint(12, 80)
        rows, weight = torch.randn(count, 2 * inputs).to(dtype)[:, ::2], torch.randn(outputs, inputs).to(dtype)
        found = few_rows.few_rows_product(rows, weight)
        tolerance = 1e-5 if dtype == torch.float32 else 2**-8
        torch.testing.assert_close(found.double(), rows.double() @ weight.double().T, atol=1e-4, rtol=tolerance)
        assert torch.equal(few_rows.few_rows_product(rows[-1:], weight), found[-1:])


@pytest.mark.parametrize("compiler", ["cc", "false", "no-such-compiler"])
def test_the_engines_product_is_right_with_or_without_a_compiler(uncompiled, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    rows, weight, bias = torch.randn(5, 256), torch.randn(600, 256), torch.randn(600)
    assert (few_rows.few_rows_product(rows, weight) is not None) == (compiler == "cc")
    for each in (weight, weight.T.contiguous().T):
        torch.testing.assert_close(inference_linear(rows, each, bias), rows @ weight.T + bias, atol=1e-3, rtol=0)
