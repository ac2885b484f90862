"""Probes: held-out texts that show, in one forward pass each, how well a model uses a long context.

A probe is a stretch of a document with spans of random tokens and facts in words planted in its middle. At its end
the spans are repeated and the facts are asked for. Probes of all lengths end in the same text, so that they compare.
"""

import random
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase

from easy_context.config.data import DataConfig
from easy_context.data.cache.corpus import Corpus, Documents, load_corpora, open_sources
from easy_context.data.formats.markers import start_tokens
from easy_context.data.formats.tokenizer import new_token_ids
from easy_context.errors import require
from easy_context.evals import wording
from easy_context.execution.evaluator import Evaluator
from easy_context.parallel.sharding import NO_TARGET
from easy_context.run_folder.records import Json

RETRIEVAL = ("copy", "fact")
SHORTEST = 16  # tokens in a probe
_SPAN, _CUE = 12, 3  # a span's first tokens only say which span comes, and are not scored
_MOST_SPANS, _MOST_FACTS, _LONGEST_WINDOW = 8, 4, 1024
_BINS = 8  # of the loss by position
# The most that one token of an answer counts. A token that a model never writes would hide all the others.
_WORST = 30
_SOLVED = 0.25  # a model solves a probe if having seen the answer cuts its loss to this share


class _Item(NamedTuple):
    """A span or a fact. Both of its texts end with the same `scored` tokens, which are the answer."""

    kind: str
    depth: float  # from 0 to 1
    planted: list[int]
    asked: list[int]
    scored: int


@dataclass(frozen=True)
class Probe:
    ids: np.ndarray  # int64 [length]
    text: np.ndarray  # the places of the document's own tokens that are scored
    window: int  # how many of those count as the short text at the start, and as the far text at the end
    answers: list[
        tuple[str, range, range]
    ]  # by depth: the kind, and where the answer is planted and asked for

    def read(self, *, whole: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the targets. Unless it is scored `whole`, the text between the windows has none."""
        text = self.text if whole else np.append(self.text[: self.window], self.text[-self.window :])
        places = np.concatenate([text, *(part for _, *both in self.answers for part in both)])
        targets = np.full_like(self.ids, NO_TARGET)
        targets[places - 1] = self.ids[places]
        return self.ids, targets

    def result(self, scores: np.ndarray, *, whole: bool) -> Json:
        """Turns the scores of the targets into mean losses. Those of retrieval are lists, by depth."""
        losses = np.zeros(len(self.ids))
        losses[np.flatnonzero(self.read(whole=whole)[1] != NO_TARGET) + 1] = scores["loss"]
        text = losses[self.text]
        found: Json = {"short": text[: self.window].mean(), "far": text[-self.window :].mean()}
        if whole:
            found["by_position"] = [part.mean() for part in np.array_split(text, _BINS)]
        for kind, planted, asked in self.answers:
            for name, places in ((kind, asked), (f"{kind}_unseen", planted)):
                found.setdefault(name, []).append(losses[places].clip(max=_WORST).mean())
        return found

    def spread_positions(self, length: int) -> np.ndarray:
        """Returns positions [n] that reach `length`, with gaps in the text between the planted items."""
        first, last = self.text[self.window], self.text[-self.window]
        jumps = np.unique([first, *(planted.stop + 1 for _, planted, _ in self.answers[:-1]), last])[1:]
        places = np.arange(len(self.ids))
        return places + np.searchsorted(jumps, places, "right") * (length - len(places)) // len(jumps)


class Probes:
    """Draws probes of `shortest` to `longest` tokens. Each is a pure function of the seed, its number and length."""

    def __init__(
        self,
        documents: Documents,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        vocab_size: int,
        shortest: int,
        longest: int,
        seed: int,
    ) -> None:
        require(shortest >= SHORTEST, f"A probe needs {SHORTEST} tokens, and this length is only {shortest}.")
        self._documents, self._tokenizer, self._seed = documents, tokenizer, seed
        self._shortest, self._longest, self._vocab_size = shortest, longest, vocab_size
        self._long = np.flatnonzero(documents.lengths >= longest).tolist()
        require(
            bool(self._long),
            f"No document has {longest:,} tokens: the longest of {len(documents):,} has "
            f"{documents.lengths.max():,}. Give longer documents, or join files with SOURCE::join=folder.",
        )
        random.Random(seed).shuffle(self._long)
        special = set(tokenizer.added_tokens_decoder) if tokenizer else set()
        known = min(vocab_size, len(tokenizer)) if tokenizer else vocab_size
        self._vocabulary = [token for token in range(known) if token not in special] or list(range(known))
        self._start = start_tokens(tokenizer) if tokenizer else []
        self._ends = [tokenizer.eos_token_id] if tokenizer and tokenizer.eos_token_id is not None else []
        self._line_break = [*self._vocabulary[:1], *(self._encode("\n") if tokenizer else ())][-1]

    def draw(self, number: int, length: int) -> Probe:
        items, window = self._items(number), min(_LONGEST_WINDOW, self._shortest // 4)
        room = length - len(self._start) - sum(len(item.planted) + len(item.asked) for item in items)
        text = self._text(number)[-room:]
        cuts = [1 + window + round(item.depth * (room - 2 * window - 1)) for item in items]
        ids, places, ends = list(self._start), list[int](), []
        for part, item in zip(np.split(text, cuts), [*items, None], strict=True):
            places += range(len(ids), len(ids) + len(part))
            ids += [*part.tolist(), *(item.planted if item else ())]
            ends.append(len(ids))
        asked = {}
        for index in random.Random(f"{self._seed} {number} order").sample(range(len(items)), len(items)):
            ids += items[index].asked
            asked[index] = range(len(ids) - items[index].scored, len(ids))
        answers = [
            (item.kind, range(ends[index] - item.scored, ends[index]), asked[index])
            for index, item in enumerate(items)
        ]
        return Probe(np.array(ids, np.int64), np.array(places[1:]), window, answers)

    def _text(self, number: int) -> np.ndarray:
        """Probes take turns among the long documents, and then go on to other stretches of them."""
        turn, which = divmod(number, len(self._long))
        tokens = self._documents.tokens(self._long[which])
        stretches = len(tokens) // self._longest
        start = (stretches // 2 + turn) % stretches * self._longest  # a book's first pages are not prose
        text = tokens[start : start + self._longest]
        # A model forgets what came before an end token, and the base lacks the tokens that a run adds.
        return np.where(np.isin(text, self._ends) | (text >= self._vocab_size), self._line_break, text)

    def _items(self, number: int) -> list[_Item]:
        """Returns what is planted, by depth. It takes at most half of the shortest probe."""
        generator = random.Random(f"{self._seed} {number}")
        count = min(_MOST_SPANS, max(self._shortest // 192, self._shortest >= 64))
        spans = [generator.choices(self._vocabulary, k=_SPAN) for _ in range(count)]
        items = [
            _Item("copy", float(depth), span, span, _SPAN - _CUE)
            for depth, span in zip(np.linspace(0, 1, count), spans, strict=True)
        ]
        count = min(_MOST_FACTS, self._shortest // 512) if self._tokenizer else 0
        keys, values = generator.sample(wording.KEYS, count), wording.held_out_values(generator, count)
        for index, (key, value) in enumerate(zip(keys, values, strict=True)):
            answer = wording.ANSWER.format(key=key)
            question = f"{wording.QUESTION.format(key=key)}\n{answer}"
            before, planted, asked = map(self._encode, (f" {answer}", f" {answer}{value}", question + value))
            # The space before a value is its own token in some vocabularies, and part of the value's in others.
            scored = len(planted) - len(before) + (planted[: len(before)] != before)
            items.append(_Item("fact", (index + 0.5) / count, planted, asked, max(1, scored)))
        return sorted(items, key=lambda item: item.depth)

    def _encode(self, text: str) -> list[int]:
        assert self._tokenizer is not None
        return self._tokenizer.encode(text, add_special_tokens=False)


class ProbesByLength:
    """An `Evaluation` of so many probes at each length."""

    identity: object = "probes"

    def __init__(self, probes: Probes, lengths: Sequence[int], samples: int) -> None:
        self._probes, self._samples = probes, samples
        self.lengths: Sequence[int] = [length for length in lengths for _ in range(samples)]

    @property
    def kinds(self) -> set[str]:
        """The kinds of retrieval that the probes have room for."""
        return {kind for kind, _, _ in self._draw(0).answers}

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(
            b"".join(self._draw(n).ids.tobytes() for n in range(len(self.lengths)))
        )

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self._draw(index).read(whole=True)

    def run(self, evaluator: Evaluator, done: Container[int] = ()) -> Iterator[tuple[int, Json]]:
        for index, scores in evaluator.scores(self.lengths, self.read, done):
            yield index, self._draw(index).result(scores, whole=True)

    def record(self, results: list[Json]) -> list[Json]:
        """Returns the mean results of each length."""
        return [
            {"length": self.lengths[first]} | mean_result(results[first : first + self._samples])
            for first in range(0, len(results), self._samples)
        ]

    def _draw(self, index: int) -> Probe:
        return self._probes.draw(index % self._samples, self.lengths[index])


def probed_corpora(
    data: DataConfig, model: str, vocab_size: int, others: Sequence[DataConfig] = ()
) -> list[Corpus]:
    """Tokenizes as a run does, with the tokens that it adds, since the tokens decide what is held out."""
    vocab_size = max(vocab_size, new_token_ids(model, data).stop)
    return load_corpora(open_sources(data, model=model, vocab_size=vocab_size, others=others), data)


def mean_result(results: Sequence[Json]) -> Json:
    return {name: np.mean([one[name] for one in results], axis=0).tolist() for name in results[0]}


def solved(result: Json) -> list[str]:
    """Returns the kinds of retrieval that work in this result. Others say nothing about a longer context."""
    return [
        kind
        for kind in RETRIEVAL
        if kind in result and fmean(result[kind]) <= _SOLVED * fmean(result[f"{kind}_unseen"])
    ]
