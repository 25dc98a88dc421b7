"""The compiled kernels for decoding on CPUs."""

import random
import shutil

import numpy as np
import pytest
import reference
import torch
from test_decode_graph import largest_gap, open_decoder, play, script

from baton.actors.rollout.engines.decoding import compiled
from baton.models.compiled import library, product
from baton.models.cpu_linear import inference_linear

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and torch.backends.cpu.get_cpu_capability().startswith("AVX")), reason="needs cc and AVX2"
)


def forget():
    library.library.cache_clear(), product._is_exact.cache_clear()


@pytest.fixture(scope="class", params=[[], ["-mno-avx512f"]], ids=["this processor", "AVX2"])
def any_size(request):
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(library, "_FLAGS", library._FLAGS + request.param)
        patch.setattr(library, "_LEAST_WEIGHTS", 0)
        forget()
        yield
    forget()


@pytest.mark.usefixtures("any_size")
class TestKernels:
    def test_products_of_any_shape_are_those_of_float64_and_a_row_does_not_depend_on_its_batch(self):
        rng = random.Random(0)
        dtypes = [torch.float32, torch.bfloat16] if library.library().suits_bfloat16() else [torch.float32]
        for count in range(1, 70):
            dtype, inputs, outputs = rng.choice(dtypes), 2 * rng.randint(1, 50), rng.randint(12, 80)
            rows, weight = torch.randn(count, 2 * inputs).to(dtype)[:, ::2], torch.randn(outputs, inputs).to(dtype)
            found = product.few_rows_product(rows, weight)
            tolerance = 1e-5 if dtype == torch.float32 else 2**-8
            torch.testing.assert_close(found.double(), rows.double() @ weight.double().T, atol=1e-4, rtol=tolerance)
            assert torch.equal(product.few_rows_product(rows[-1:], weight), found[-1:])

    @pytest.mark.parametrize(
        ("family", "settings"),
        [
            ("llama", {"head_dim": 64, "attention_bias": True, "mlp_bias": True}),
            ("qwen3", {"head_dim": 128}),
            ("qwen2", {"hidden_size": 64}),
            ("mistral", {"head_dim": 48, "sliding_window": 25}),
        ],
    )
    def test_the_pass_gives_the_logprobs_of_float64_and_sees_an_update(self, model_folder, family, settings):
        folder = model_folder(family, **settings)
        model, decoder = open_decoder(folder, capture=None)
        plain = reference.load(folder)
        assert str(decoder) == "batches, with a fused pass in C"
        for name, parameter in plain.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)  # biases start at 0, and norms at 1
            model.get_parameter(name).copy_(parameter)
        long_prompt = np.random.default_rng(0).integers(5, 300, 290).tolist()
        samples = [*script(35, 12, 3), (0, long_prompt, long_prompt[:140])]
        assert largest_gap(plain, samples, play(decoder, samples)) < 1e-4

    def test_a_pass_that_is_wrong_is_not_used(self, model_folder, monkeypatch):
        monkeypatch.setattr(compiled.CompiledBlocks, "run", lambda *_: None)
        _, decoder = open_decoder(model_folder(head_dim=16), capture=None)
        assert decoder.shortcut is None and "not in C because its log-probs are off" in str(decoder)

    def test_weights_that_are_not_finite_show_in_the_logits(self, model_folder):
        model, decoder = open_decoder(model_folder(head_dim=16), capture=None)
        decoder.add(0, [5, 6], 3)
        decoder.step()
        decoder.append(0, 7)
        model.model.layers[0].self_attn.q_proj.weight[0, 0] = torch.nan
        assert decoder.shortcut and decoder.step()[1].isnan().all()


@pytest.mark.parametrize("compiler", ["cc", "false", "no-such-compiler"])
def test_the_engines_product_is_right_with_or_without_a_compiler(request, monkeypatch, compiler):
    forget()
    request.addfinalizer(forget)
    monkeypatch.setenv("CC", compiler)
    rows, weight, bias = torch.randn(5, 256), torch.randn(600, 256), torch.randn(600)
    assert (product.few_rows_product(rows, weight) is not None) == (compiler == "cc")
    for each in (weight, weight.T.contiguous().T):
        torch.testing.assert_close(inference_linear(rows, each, bias), rows @ weight.T + bias, atol=1e-3, rtol=0)
