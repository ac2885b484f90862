"""Scales a recipe's learning rates to the size of the model's weights.

Adam moves each weight by about the rate in a step, whatever the weight's size. The published rates are for Llama, so
a model whose weights are ten times as large needs ten times the rate for the same change.
"""

import math
import re
from statistics import median

from easy_context.config.run_file import run_file_text
from easy_context.io.adapters import with_bases
from easy_context.weights.pretrained import PretrainedWeights, middle

USUAL_SIZE = 0.02
_UNSCALED = "Before training, extend scales this to the model's weights, unless you change it from"
_RATE = re.compile(rf"^( *)# {_UNSCALED} (\S+)\.\n *learning_rate: (\S+)\n", re.MULTILINE)


def unscaled_note(rate: float) -> str:
    """Returns the comment that marks a rate as still to be scaled. A dry run reads no weights."""
    return f"{_UNSCALED} {_spelt(rate)}."


def has_unscaled_rates(recipe: str) -> bool:
    return any(noted == rate for _, noted, rate in _RATE.findall(recipe))


def with_scaled_rates(recipe: str, size: float, least: float) -> str:
    """Returns the text of a recipe with rates for weights of this size. Rates that the user has changed stay."""

    def scaled(match: re.Match[str]) -> str:
        indent, noted, rate = match.groups()
        if noted != rate:
            return match[0]
        new = max(least, float(f"{float(rate) * size / USUAL_SIZE:.2g}"))
        why = f"{rate} for weights of size {USUAL_SIZE}, and this model's are of size {size:g}."
        return f"{indent}# {why}\n{indent}learning_rate: {_spelt(new)}\n"

    return _RATE.sub(scaled, recipe)


def weight_size(model: str) -> float:
    """Returns the median over the model's matrices of their root mean square, from a sample of each."""
    tensors = PretrainedWeights(with_bases(model)[-1]).tensors.values()
    sizes = (middle(one).double().square().mean().sqrt().item() for one in tensors if len(one.shape) > 1)
    return float(f"{median([one for one in sizes if 0 < one < math.inf] or [USUAL_SIZE]):.2g}")


def _spelt(rate: float) -> str:
    return run_file_text({"rate": rate}).split()[-1]
