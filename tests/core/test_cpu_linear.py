import copy

import pytest
import torch

from baton.models import cpu_linear
from baton.models.cpu_linear import inference_linear, use_fast_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(params=["AVX512", "AVX2", "DEFAULT"])
def capability(request, monkeypatch):
    """Takes each kind of processor's path on this one. oneDNN gives the same products on any, only more slowly."""
    monkeypatch.setattr(cpu_linear, "_CAPABILITY", request.param)
    monkeypatch.setattr(cpu_linear, "_HAS_TUNED_MKL", False)
    return request.param


def onednn_calls(profile):
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.function_events)


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (3, 5), (64,), (1, 65), (2, 200), (1, 0)])
@pytest.mark.parametrize("bias", [False, True])
def test_outputs_and_gradients_are_those_of_float64(capability, shape, bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(48, 100, bias)
    exact = copy.deepcopy(layer).double()
    use_fast_linear(layer)
    inputs, weights = torch.randn(*shape, 96)[..., ::2], torch.randn(*shape, 100)
    found = []
    with torch.autograd.profiler.profile() as profile:
        for each in (layer, exact):
            given = inputs.to(each.weight.dtype).detach().requires_grad_()
            ((outputs := each(given)) * weights).sum().backward()
            with torch.inference_mode():
                sampled = each(given)
            assert sampled.is_contiguous()
            found.append([outputs, sampled, given.grad, *(parameter.grad for parameter in each.parameters())])
    assert onednn_calls(profile) == (4 if capability == "AVX512" and inputs.numel() else 0)
    torch.testing.assert_close(*found, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [1, 16, 64, 65])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_the_engines_products_are_those_of_float64(capability, count, dtype, tolerance):
    if (capability, dtype) == ("AVX512", torch.bfloat16) and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 kernels for this processor")
    torch.manual_seed(0)
    given = [torch.randn(shape).to(dtype) for shape in [(count, 48), (100, 48), (100,)]]
    exact = torch.nn.functional.linear(*(each.double() for each in given))
    with torch.autograd.profiler.profile() as profile:
        found = inference_linear(*given)
    torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=tolerance / 10)
    gains = capability == "AVX512" or (capability == "AVX2" and dtype == torch.float32 and count <= 64)
    assert onednn_calls(profile) == int(gains)
