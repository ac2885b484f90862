"""Compares ways to extend a model for the same compute, and scores extended models, all with stock transformers.

    python benchmarks/extension.py --train moby-dick.txt --test pride-and-prejudice.txt
    python benchmarks/extension.py --test pride-and-prejudice.txt --documents 2 --score output/smollm/final

The training loop is plain torch, so that it can try what the trainer does not offer. Each line of the output has
losses: on short text from the test book and from source code, on the end of a long text with all of its context and
with the base's length of it, on spans of random tokens when they are repeated, and on facts when they are asked for.
"""

import argparse
import json
import math
import random
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from easy_context.data.recall import with_exercises

WINDOW, SPAN, CUE = 768, 12, 3
CODE = ("argparse.py", "difflib.py", "shutil.py", "tarfile.py")
NAMES = ("Harriet", "Edmund", "Rosalind", "Barnaby", "Cordelia", "Lucian")


@dataclass(frozen=True)
class Recipe:
    tokens: int = 16384
    row: int = 1024  # tokens in a step
    ramp: tuple[float, float] = (3, 6)  # YaRN's beta_slow and beta_fast
    rate: float = 1  # times --rate
    recall: float = 0.1
    kl: float = 0.0
    skips: bool = False  # positions jump, so that they span the whole length
    short_share: float = 0.0  # of the rows, those that are cut into documents of a quarter of the row


USUAL = Recipe()
RECIPES = {
    "untrained, YaRN's own ramp": replace(USUAL, tokens=0, ramp=(1, 32)),
    "untrained": replace(USUAL, tokens=0),
    "recall": USUAL,
    "no recall": replace(USUAL, recall=0),
    "skipped positions": replace(USUAL, skips=True),
    "short documents": replace(USUAL, short_share=0.4),
    "one long row": replace(USUAL, tokens=8192, row=8192),  # which costs as much as 16 short ones
    "KL": replace(USUAL, kl=4),
    "KL, higher rate": replace(USUAL, kl=4, rate=2),
}


def load(name: str, ramp: tuple[float, float] | None = None, length: int = 0) -> PreTrainedModel:
    config = AutoConfig.from_pretrained(name)
    if ramp:
        own = config.max_position_embeddings
        config.rope_parameters |= {"rope_type": "yarn", "factor": length / own}
        config.rope_parameters |= {"original_max_position_embeddings": own}
        config.rope_parameters |= {"beta_slow": float(ramp[0]), "beta_fast": float(ramp[1])}
        config.max_position_embeddings = length
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)


def train(
    model: PreTrainedModel, base: PreTrainedModel, book: list[int], recipe: Recipe, length: int
) -> None:
    steps, row, generator = recipe.tokens // recipe.row, recipe.row, random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    warmup, reach = math.ceil(steps / 10), base.config.max_position_embeddings
    for step, number in enumerate(generator.sample(range(len(book) // row), steps)):
        decay = (1 + math.cos(math.pi * max(0, step - warmup) / max(1, steps - warmup))) / 2
        optimizer.param_groups[0]["lr"] = recipe.rate * min(1, (step + 1) / warmup) * decay
        parts = 4 if int((step + 1) * recipe.short_share) > int(step * recipe.short_share) else 1
        texts = np.array(book[number * row : (number + 1) * row]).reshape(parts, -1)
        pairs = [
            with_exercises(text, recipe.recall, generator)
            if recipe.recall
            else (text, np.append(text[1:], -100))
            for text in texts
        ]
        ids, targets = (torch.tensor(np.stack(part)) for part in zip(*pairs, strict=True))
        positions = torch.arange(ids.shape[1])[None].clone()
        if recipe.skips:
            positions[:, generator.randrange(1, row) :] += generator.randrange(length - row)
        # With a mask, transformers does not take a jump in the positions for the start of a document.
        logits = model(ids, torch.ones_like(ids), positions, use_cache=False).logits
        log_probs = logits.log_softmax(-1)
        loss = functional.nll_loss(log_probs.flatten(0, 1), targets.flatten(), reduction="sum")
        if recipe.kl:
            with torch.no_grad():
                theirs = base(ids[:, :reach], use_cache=False).logits.log_softmax(-1)
            each = functional.kl_div(log_probs[:, :reach], theirs, reduction="none", log_target=True).sum(-1)
            loss = loss + recipe.kl * each[targets[:, :reach] >= 0].sum()
        (loss / (targets >= 0).sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


class Test:
    """Documents from the middle of a book. Whatever their length, they end in the same text."""

    def __init__(self, name: str, book: Path, length: int, documents: int) -> None:
        self.tokenizer, self.length, self.documents = AutoTokenizer.from_pretrained(name), length, documents
        self.book = self.encode(book.read_text("utf-8-sig"))
        library = Path(sysconfig.get_path("stdlib"))
        self.code = [
            self.encode((library / name).read_text("utf-8"))[:WINDOW] for name in CODE[: 2 * documents]
        ]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def figures(self, model: PreTrainedModel, length: int, own_length: int) -> dict[str, float]:
        found: dict[str, list[float]] = {
            "code": [losses(model, ids, {"": range(1, WINDOW)})[""] for ids in self.code]
        }
        for number in range(self.documents):
            end = len(self.book) * (number + 1) // (self.documents + 1)
            start = self.book[end - self.length :][:WINDOW]
            figures = losses(model, start, {"short": range(1, WINDOW)})
            figures |= losses(model, *self.document(end, length, number))
            if length != own_length:
                figures["far, short context"] = losses(model, *self.document(end, own_length, number))["far"]
            for name, value in figures.items():
                found.setdefault(name, []).append(value)
        return {name: round(fmean(values), 3) for name, values in found.items()}

    def document(self, end: int, length: int, seed: int) -> tuple[list[int], dict[str, range | list[int]]]:
        """Returns the tokens, and the places at which each kind of loss is taken."""
        generator = random.Random(seed)
        spans = [generator.choices(range(100, len(self.tokenizer) - 100), k=SPAN) for _ in range(8)]
        items = [("copy", span, span, SPAN - CUE) for span in spans]
        for place, name in enumerate(generator.sample(NAMES, 4)):
            start, value = f" The number of {name}'s house is", f" {generator.randrange(10**5, 10**6)}"
            asked = self.encode(f"\nWhat is the number of {name}'s house?{start}{value}")
            items.insert(
                3 * place + 1, ("fact", self.encode(f"{start}{value}."), asked, len(self.encode(value)))
            )
        room = length - sum(len(planted) + len(asked) for _, planted, asked, _ in items)
        text, ids, last = self.book[end - room : end], list[int](), 0
        first = min(WINDOW, (room - WINDOW) // 2)
        for cut, item in zip(np.linspace(first, room - WINDOW, len(items), dtype=int), items, strict=True):
            ids, last = ids + text[last:cut] + item[1], cut
        ids += text[last:]
        places: dict = {"far": range(len(ids) - WINDOW, len(ids)), "copy": [], "fact": []}
        for kind, _, asked, scored in generator.sample(items, len(items)):
            ids += asked
            places[kind] += range(len(ids) - scored, len(ids))
        return ids, places


@torch.no_grad()
def losses(model: PreTrainedModel, ids: list[int], places: dict) -> dict[str, float]:
    tokens, wanted = torch.tensor(ids), torch.tensor([place for one in places.values() for place in one])
    logits = model(tokens[None], logits_to_keep=wanted - 1, use_cache=False).logits[0]
    parts = functional.cross_entropy(logits, tokens[wanted], reduction="none").split(
        [*map(len, places.values())]
    )
    return {name: part.mean().item() for name, part in zip(places, parts, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--train", type=Path, help="a book to train on")
    parser.add_argument("--test", type=Path, required=True, help="another book")
    parser.add_argument("--rate", type=float, default=1e-4, help="the peak learning rate")
    parser.add_argument("--documents", type=int, default=1)
    parser.add_argument("--recipes", nargs="+", choices=["base", *RECIPES], default=["base", *RECIPES])
    parser.add_argument("--score", nargs="+", default=[], help="score these models, and train nothing")
    options = parser.parse_args()
    base, length = load(options.model), options.length
    test, own = (
        Test(options.model, options.test, length, options.documents),
        base.config.max_position_embeddings,
    )
    for name in ["base", *options.score] if options.score else options.recipes:
        if name == "base":
            figures = test.figures(base, own, own)
        elif options.score:
            figures = test.figures(load(name), length, own)
        else:
            recipe = replace(RECIPES[name], rate=RECIPES[name].rate * options.rate)
            model = load(options.model, recipe.ramp, length)
            train(model, base, test.encode(options.train.read_text("utf-8-sig")), recipe, length)
            figures = test.figures(model, length, length)
        print(json.dumps({"name": name} | figures), flush=True)


if __name__ == "__main__":
    main()
