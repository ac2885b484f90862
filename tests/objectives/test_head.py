import pytest
import torch

from easy_context.objectives.head import Head


@pytest.mark.parametrize("spread", [0.1, 30], ids=["flat", "probabilities that round to zero"])
def test_chunks_match_cross_entropy_in_float64(spread):
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 8).requires_grad_(), torch.nn.Parameter(spread * torch.randn(50, 8))
    targets, weights, head = torch.randint(50, (23,)), torch.rand(23), Head(weight, chunk_tokens=5)
    logits = hidden.double() @ weight.double().T
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    wanted = torch.autograd.grad(0.3 * (weights * expected).sum(), [hidden, weight])

    with torch.no_grad():
        scored = head(hidden, targets)
    assert scored.greedy_tokens.tolist() == logits.argmax(1).tolist()
    fused, general = head(hidden, targets, weights), head(hidden, targets)
    for scores in (scored, fused, general):
        torch.testing.assert_close(-scores.log_probs, expected.float())
    assert fused.loss.item() == pytest.approx((weights * expected).sum().item(), rel=1e-6)
    for loss in (fused.loss, -(weights * general.log_probs).sum()):
        for mine, reference in zip(torch.autograd.grad(0.3 * loss, [hidden, weight]), wanted, strict=True):
            assert (mine - reference).norm() < 1e-5 * reference.norm()


def test_a_bf16_head_takes_the_fp32_states_of_a_decoder_such_as_ergo():
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 8).requires_grad_(), torch.nn.Parameter(torch.randn(50, 8).bfloat16())
    targets = torch.randint(50, (23,))
    expected = torch.nn.functional.cross_entropy(
        (hidden.bfloat16() @ weight.T).float(), targets, reduction="sum"
    )
    loss = Head(weight, chunk_tokens=5)(hidden, targets, torch.ones(23)).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    (mine,), (wanted,) = (torch.autograd.grad(one, hidden) for one in (loss, expected))
    assert mine.dtype == torch.float32 and (mine - wanted).norm() < 2**-7 * wanted.norm()


def test_bias_scale_and_cap_match_autograd():
    torch.manual_seed(0)
    leaves = hidden, weight, bias = [torch.nn.Parameter(torch.randn(size)) for size in ((23, 8), (50, 8), 50)]
    targets, weights = torch.randint(50, (23,)), torch.rand(23)
    head = Head(weight, 5, bias, scale=0.7, cap=2.0)
    logits = 2 * torch.tanh(0.7 * (hidden @ weight.T + bias) / 2)
    expected = (weights * torch.nn.functional.cross_entropy(logits, targets, reduction="none")).sum()
    wanted = torch.autograd.grad(expected, leaves)
    for loss in (head(hidden, targets, weights).loss, -(weights * head(hidden, targets).log_probs).sum()):
        assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), wanted)


def test_trained_rows_of_a_frozen_head_match_autograd():
    torch.manual_seed(0)
    leaves = hidden, rows = [torch.nn.Parameter(torch.randn(size)) for size in ((23, 8), (3, 8))]
    weight, targets, weights = torch.randn(9, 8), torch.randint(9, (23,)), torch.rand(23)
    head = Head(torch.nn.Parameter(weight, requires_grad=False), 5, scale=0.7, cap=2.0)
    head.tokens, head.lora_token_rows = torch.tensor([8, 1, 4]), rows
    logits = 2 * torch.tanh(0.7 * (hidden @ weight.index_add(0, head.tokens, rows).T) / 2)
    expected = (weights * torch.nn.functional.cross_entropy(logits, targets, reduction="none")).sum()
    wanted = torch.autograd.grad(expected, leaves)
    for loss in (head(hidden, targets, weights).loss, -(weights * head(hidden, targets).log_probs).sum()):
        assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), wanted)
