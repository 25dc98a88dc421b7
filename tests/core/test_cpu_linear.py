import copy

import pytest
import torch

from baton.models.cpu_linear import inference_linear, use_fast_linear


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (3, 5), (64,), (1, 65), (2, 200), (1, 0)])
@pytest.mark.parametrize("bias", [False, True])
def test_outputs_and_gradients_are_those_of_float64(shape, bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(48, 100, bias)
    exact = copy.deepcopy(layer).double()
    use_fast_linear(layer)
    inputs, weights = torch.randn(*shape, 96)[..., ::2], torch.randn(*shape, 100)
    found = []
    for each in (layer, exact):
        given = inputs.to(each.weight.dtype).detach().requires_grad_()
        ((outputs := each(given)) * weights).sum().backward()
        with torch.inference_mode():
            sampled = each(given)
        assert sampled.is_contiguous()
        found.append([outputs, sampled, given.grad, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(*found, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [1, 16, 64, 65])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_the_engines_products_are_those_of_float64(count, dtype, tolerance):
    torch.manual_seed(0)
    given = [torch.randn(shape).to(dtype) for shape in [(count, 48), (100, 48), (100,)]]
    exact = torch.nn.functional.linear(*(each.double() for each in given))
    torch.testing.assert_close(inference_linear(*given).double(), exact, atol=tolerance, rtol=tolerance / 10)
