"""The targets' log-probabilities, a few tokens at a time: a row's logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from easy_context.objectives.terms import Terms, TopK, apply_terms


@dataclass(frozen=True)
class Logits:
    """Stands for cap x tanh(scale x (weight x hidden + bias) / cap), with `rows` added to the weight."""

    hidden: Tensor  # [T, hidden size]
    weight: Tensor
    bias: Tensor | None
    rows: Tensor | None  # [K, hidden size]
    tokens: Tensor | None  # [K]: where in the weight the rows are added. Without them, none are
    chunk_tokens: int
    scale: float
    cap: float | None

    @torch.no_grad()
    def of(self, tokens: slice, buffer: Tensor | None = None) -> Tensor:
        """Returns the fp32 logits [tokens, vocabulary] of some of the targets."""
        hidden = self.hidden[tokens]
        logits = torch.mm(
            hidden, self.weight.T, out=None if buffer is None else buffer[: len(hidden)]
        ).float()
        if self.bias is not None:
            logits += self.bias
        if self.rows is not None and self.tokens is not None:
            logits[:, self.tokens] += hidden @ self.rows.T
        if self.cap:
            logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        elif self.scale != 1:
            logits *= self.scale
        return logits

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields all logits in chunks, which use one buffer."""
        buffer = self.hidden.new_empty(min(self.chunk_tokens, len(self.hidden)), len(self.weight))
        for start in range(0, len(self.hidden), self.chunk_tokens):
            yield (tokens := slice(start, start + self.chunk_tokens)), self.of(tokens, buffer)

    def log_probs(self, tokens: slice) -> tuple[None, Tensor]:
        """Makes this a teacher's `Distribution`."""
        logits = self.of(tokens)
        return None, torch.log_softmax(logits, 1, out=logits)

    def top(self, count: int) -> TopK:
        """Returns each target's likeliest tokens, with probabilities that are scaled to sum to 1."""
        count = min(count, len(self.weight))
        found = self.hidden.new_empty(len(self.hidden), 2, count, dtype=torch.float32)
        for tokens, chunk in self.chunks():
            best = chunk.topk(count)
            found[tokens, 0], found[tokens, 1] = best.indices, best.values.log_softmax(1)
        return TopK(found)

    def cut(self, vocabulary: int) -> "Logits":
        """Leaves out the logits past a vocabulary's size."""
        bias = None if self.bias is None else self.bias[:vocabulary]
        return replace(self, weight=self.weight[:vocabulary], bias=bias)


class Scores(NamedTuple):
    log_probs: Tensor  # [T] fp32
    # The weighted sum of the terms and, given weights, of -log_probs. With weights, only this has a gradient.
    loss: Tensor | None = None
    greedy_tokens: Tensor | None = None  # without gradients: [T], the token with the highest logit
    values: dict[str, Tensor] | None = None  # [T] of each term


class Head(nn.Module):
    """Replaces `lm_head`, since ZeRO gathers a weight only inside its own module's forward."""

    tokens: Tensor | None
    lora_token_rows: nn.Parameter | None  # [K, hidden size], trained and added to the frozen rows of `tokens`

    def __init__(
        self,
        weight: nn.Parameter,
        chunk_tokens: int,
        bias: nn.Parameter | None = None,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        super().__init__()
        self.weight, self.bias, self._options = weight, bias, (chunk_tokens, scale, cap)
        self.register_buffer("tokens", None, persistent=False)
        self.register_parameter("lora_token_rows", None)

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None,
        weights: Tensor | None = None,
        terms: Terms | None = None,
    ) -> Scores | Logits:
        """Scores `targets` [T] from `hidden` [T, hidden size]. With `weights` [T], it returns their loss too.

        Without targets it returns the `Logits`, which keep the gathered weight for as long as they live.
        """
        hidden = hidden.to(self.weight.dtype)  # some decoders keep their residual stream in fp32
        inputs: tuple[Any, ...] = hidden, self.weight, self.bias, self.lora_token_rows
        if targets is None:
            inputs = tuple(None if one is None else one.data for one in inputs)
        logits = Logits(*inputs, self.tokens, *self._options)  # type: ignore[call-arg]
        if targets is None:
            return logits
        if terms:  # they hold up to two more tensors of a chunk's size
            logits = replace(logits, chunk_tokens=-(-logits.chunk_tokens // 2))
        if weights is not None or torch.is_grad_enabled():
            scoring = _Scoring(logits, targets, terms or {})
            return Scores(*_Score.apply(scoring, weights, *inputs), values=scoring.values)  # type: ignore[misc]
        log_probs, greedy = torch.empty_like(targets, dtype=torch.float32), torch.empty_like(targets)
        for tokens, chunk in logits.chunks():
            greedy[tokens] = chunk.argmax(1)
            log_probs[tokens] = _to_probabilities(chunk, targets[tokens])
        return Scores(log_probs, greedy_tokens=greedy)


def _to_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Overwrites the logits with their softmax, and gives each target's log-probability."""
    behind = logits.amax(1) - logits.gather(1, targets[:, None])[:, 0]
    # By way of the likeliest token, since the target's own probability may round to zero.
    return torch.softmax(logits, 1, out=logits).amax(1).log() - behind


class _Scoring:
    """Goes through the logits of one pass. It leaves each term's values [T] in `values`."""

    def __init__(self, logits: Logits, targets: Tensor, terms: Terms) -> None:
        self.logits, self.targets, self.terms = logits, targets, terms
        self.values = {name: torch.empty_like(targets, dtype=torch.float32) for name in terms}

    def log_probs(self) -> Tensor:
        found = torch.empty_like(self.targets, dtype=torch.float32)
        for tokens, chunk in self.logits.chunks():
            found[tokens] = self._score(chunk, tokens, None)
            del chunk  # before the next is made
        return found

    def gradients(self, weights: Tensor) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """Returns the log-probabilities, and the gradients of the terms and of the cross-entropy under `weights`.

        Those are the hidden states', and then in fp32 those of the weight, the bias and the rows, if they train.
        """
        logits, hidden, weight, rows = self.logits, self.logits.hidden, self.logits.weight, self.logits.rows
        log_probs, grad_hidden = torch.empty_like(self.targets, dtype=torch.float32), torch.empty_like(hidden)
        sums = grad_weight, grad_bias, grad_rows = [
            torch.zeros_like(one, dtype=torch.float32) if one is not None and one.requires_grad else None
            for one in (weight, logits.bias, rows)
        ]
        # Without terms, a token's weight goes onto its hidden state, which is far narrower than its logits.
        factors = torch.ones_like(weights) if self.terms else weights
        factors = factors if logits.scale == 1 else factors * logits.scale
        for tokens, chunk in logits.chunks():
            slope = (chunk / logits.cap).square_().neg_().add_(1) if logits.cap else None
            log_probs[tokens] = self._score(chunk, tokens, weights[tokens])
            grad_logits = (chunk if slope is None else chunk.mul_(slope)).to(hidden.dtype)
            unweighted = grad_logits @ weight
            if rows is not None and grad_rows is not None:
                unweighted.addmm_(grad_logits[:, logits.tokens], rows)
                grad_rows.addmm_(
                    (chunk[:, logits.tokens] * factors[tokens, None]).float().T, hidden[tokens].float()
                )
            torch.mul(unweighted, factors[tokens, None], out=grad_hidden[tokens])
            if grad_bias is not None:
                grad_bias += factors[tokens].float() @ chunk
            if grad_weight is not None:
                weighted = (hidden[tokens] * factors[tokens, None]).to(hidden.dtype)
                if hidden.dtype == torch.float32:
                    grad_weight.addmm_(grad_logits.T, weighted)
                else:
                    grad_weight += grad_logits.T @ weighted
            del chunk, grad_logits, unweighted, slope  # before the next chunk is made
        return log_probs, grad_hidden, sums

    def _score(self, chunk: Tensor, tokens: slice, weights: Tensor | None) -> Tensor:
        """Returns the chunk's log-probabilities. With `weights`, the chunk becomes its own gradient."""
        targets = self.targets[tokens]
        if self.terms:
            log_probs, values = apply_terms(chunk, tokens, targets, self.terms, weights)
            for name, found in values.items():
                self.values[name][tokens] = found
            return log_probs
        log_probs = _to_probabilities(chunk, targets)
        if weights is not None:
            chunk.scatter_(1, targets[:, None], log_probs[:, None].expm1())
        return log_probs


class _Score(torch.autograd.Function):
    """Given weights, the forward computes the gradients from the same logits: three matrix products, not four.

    Otherwise the backward learns each token's weight from the loss, and computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, scoring: _Scoring, weights: Tensor | None, *inputs: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.chunk_tokens = scoring.logits.chunk_tokens
        if weights is None:
            ctx.scoring, log_probs = scoring, scoring.log_probs()
            loss = log_probs.new_zeros((), dtype=torch.float64)
        else:
            log_probs, *ctx.gradients = scoring.gradients(weights)
            ctx.mark_non_differentiable(log_probs)
            loss = -(weights * log_probs).sum(dtype=torch.float64)
        for name, term in scoring.terms.items():
            loss += (term.weights * scoring.values[name]).sum(dtype=torch.float64)
        return log_probs, loss

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad_outputs[1].float()
        if scoring := vars(ctx).pop("scoring", None):
            terms = {
                name: replace(one, weights=scale * one.weights)
                for name, one in scoring.terms.items()
                if one.has_gradient
            }
            _, grad_hidden, sums = _Scoring(scoring.logits, scoring.targets, terms).gradients(
                -grad_outputs[0]
            )
        else:
            grad_hidden, sums = vars(ctx).pop("gradients")
            # Scaled in fp32: a scale rounded to bf16 would shift every gradient by up to 0.4%.
            for chunk in grad_hidden.split(ctx.chunk_tokens):
                chunk.copy_(chunk.float() * scale)
            sums = [None if total is None else total.mul_(scale) for total in sums]
        return (
            None,
            None,
            grad_hidden,
            *(None if total is None else total.to(grad_hidden.dtype) for total in sums),
        )
