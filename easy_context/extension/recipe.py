"""Chooses a recipe: the stages with their data, batch and rate, full training or LoRA, and the gates.

docs/reference/extension.md gives the source of each rule.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from easy_context.config.extending import Request
from easy_context.config.model import ModelConfig
from easy_context.config.stages import Stages, changed
from easy_context.errors import UserError, require
from easy_context.extension.candidates import OWN
from easy_context.extension.mixture import Data, Mixture
from easy_context.extension.rates import unscaled_note
from easy_context.models.architecture import load_model_config
from easy_context.models.rope import rope_for_length, rope_reach
from easy_context.planner.choice import leanest
from easy_context.planner.hardware import Cluster
from easy_context.training.estimates import SUGGESTED_RANK, estimate_stages
from easy_context.training.final_evaluation import verdict_problem

FINAL = "final"
_GROWTH, _SHORTEST = 8, 256  # from one stage's length to the next; the least length of a first stage
_TOKENS_PER_PARAMETER = 0.3
_STEPS, _LARGEST_STEP = 500, 2**22  # the steps that a stage aims at; the most tokens in one
_RATE, _LAST_RATE, _LORA_GAIN = 1e-5, 5e-6, 10
_KL_WEIGHT, _RECALL_SHARE, _SHORT_TEXT_MARGIN = 4.0, 0.1, 1.02
_GIVEN = "Given to extend."
JUDGING = (
    *("gate", "verdict", "verdict_samples", "eval_lengths"),
    *("eval_tasks", "eval_task_limit", "eval_include_path"),
)
# These may differ from one launch to the next, so the file does not hold them.
_OF_ONE_LAUNCH = ("dry_run", "resume", "stop_at_step", "ignore_gates", "profile")


class Choice(NamedTuple):
    reason: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    budget: str  # a sentence
    top: list[Choice]
    rope: dict[str, Any]  # what the search is to replace; empty if the user has chosen
    stages: list[list[Choice]]


class _Size(NamedTuple):
    length: int
    rows: int  # in a step; 0 if the budget is in steps or epochs
    tokens: int


class Recipes:
    """Reads the model's config and counts the data, and then gives the recipe for any budget."""

    def __init__(self, request: Request, cluster: Cluster) -> None:
        self._request, self._run, self._given, self._cluster = request, request.run, request.given, cluster
        run, length = request.run, request.run.data.seq_length
        base = load_model_config(ModelConfig(model=run.model.model), training=False)  # without RoPE flags
        self._reach = rope_reach(base)
        require(
            self._reach < math.inf,
            f"{run.model.model} has no RoPE in the layers that see the whole row, so extend has nothing to scale. "
            "If it takes rows of this length, train it with `train`.",
        )
        self._model = estimate_stages(Stages(run.output_dir, (run,)), cluster)[0].job.model
        self._rope = (rope_for_length(base, length) or OWN) if run.model.scales_rope_to_fit else {}
        self._data: Data | None = None
        self._verdict = list(run.watch.verdict if "verdict" in self._given else run.watch.eval_dataset)
        if "dataset" in self._given:
            self._data = Data.read(run.data, model=run.model.model, vocab_size=self._model.shape.vocab_size)
            self._data.require_long(length)
            if self._verdict and (
                problem := verdict_problem(changed(run, verdict=self._verdict), run.model.model)
            ):
                require("verdict" not in self._given, problem)
                self._verdict = []  # --eval-dataset keeps its usual job
            if not self._verdict:
                self._data = self._data.holding_out(length, run.watch.verdict_samples)
        self._lighter = next(filter(self._fits, self._ways_to_train()), None)
        if self._lighter is None and not run.dry_run:
            raise UserError(
                f"A row of {length:,} tokens does not fit on this hardware, even with LoRA. Lower --seq-length, or "
                "see how many GPUs it takes with `extend --dry-run --gpu TYPE --num-gpus N`."
            )

    def usual(self) -> Recipe:
        """Returns the recipe for a budget in tokens, steps or epochs, or for none."""
        if tokens := self._given.get("max_train_tokens"):
            return self.for_tokens(tokens, f"The budget is {tokens:,} tokens in all stages together.")
        if self._has_one_stage:
            batch, length, data = self._run.batch, self._run.data.seq_length, self._data
            tokens = (batch.max_train_steps or 0) * self._given_rows * length
            if data:
                tokens += int(
                    (batch.num_epochs or 0) * (data.long_tokens(length) + data.short_tokens(length))
                )
                data.require_enough(length, max(1, tokens), tokens)
            return self._recipe([_Size(length, 0, tokens)], "Steps and epochs count in one stage.")
        tokens = int(float(f"{_TOKENS_PER_PARAMETER * self._model.whole.total:.1g}"))
        why, length = f"{_TOKENS_PER_PARAMETER} for each of the model's parameters", self._run.data.seq_length
        if self._data and (most := self._data.one_epoch(length) * len(self._lengths())) < tokens:
            tokens, why = most, "so that the last stage sees each long document once"
        tokens = max(tokens, length * self._rows(length, 0))
        return self.for_tokens(
            tokens,
            f"No budget was given, so it is {tokens:,} tokens, {why}. --max-train-tokens sets another.",
        )

    def for_tokens(self, budget: int, sentence: str, *, is_trial: bool = False) -> Recipe:
        """Shares the budget evenly, in whole steps. A stage that cannot have one is left out."""
        sizes, left, lengths = list[_Size](), budget, self._lengths()
        for number, length in reversed(list(enumerate(lengths, 1))):
            rows = self._rows(length, left // number)
            steps = max(left // number // (rows * length), not sizes)
            require(
                steps * rows * length <= left,
                f"A budget of {budget:,} tokens is less than one step of {rows * length:,}. Raise it"
                f"{', or lower --global-batch-size' * (rows > 1)}.",
            )
            sizes[:0] = [_Size(length, rows, steps * rows * length)] * bool(steps)
            left -= steps * rows * length
        for size in reversed(sizes) if self._data and not is_trial else ():
            if size.length > self._reach or size is sizes[-1]:
                self._data.require_enough(size.length, size.tokens, budget)  # type: ignore[union-attr]
        return self._recipe(sizes, sentence)

    def _ways_to_train(self) -> list[dict[str, Any]]:
        """Returns the settings of full training and of each kind of LoRA, the best first."""
        lora, nf4 = {"lora_rank": SUGGESTED_RANK}, {"quantize": "nf4"}
        more = lora | {"lora_train_embeddings": True, "lora_train_norms": True}
        ways: list = [{}] * (not self._run.lora.lora_rank) + [more, more | nf4, lora, lora | nf4]
        return [self._choice("", **way).values for way in ways]

    def _fits(self, way: dict[str, Any]) -> bool:
        """The last stage has the longest rows, and the first one may have a teacher beside the model."""
        first, *later = self._lengths()
        configs = [changed(self._run, **way)]
        if later:
            taught = self._choice("", kl_weight=_KL_WEIGHT).values
            configs.append(changed(configs[0], **taught, seq_length=first, gate=(), eval_lengths=()))
        stages = estimate_stages(Stages(self._run.output_dir, tuple(configs)), self._cluster)
        return all(leanest(stage.job).fits() for stage in stages)

    @property
    def _has_one_stage(self) -> bool:
        return bool({"max_train_steps", "num_epochs"} & self._given.keys())

    @property
    def _given_rows(self) -> int:
        return self._run.batch.rows_per_step(self._run.parallel.replicas(self._cluster.world))

    def _lengths(self) -> list[int]:
        lengths = [self._run.data.seq_length]
        while lengths[0] > self._reach and not self._has_one_stage:
            lengths.insert(0, max(lengths[0] // _GROWTH, int(min(_SHORTEST, self._reach))))
        return lengths

    def _rows(self, length: int, tokens: int) -> int:
        if {"global_batch_size", "batch_size", "gradient_accumulate_every"} & self._given.keys():
            return self._given_rows
        return 2 ** int(math.log2(max(1, min(tokens / _STEPS, _LARGEST_STEP) / length)))

    def _recipe(self, sizes: list[_Size], budget: str) -> Recipe:
        own = ["seq_length", "dataset", "dataset_weights", "max_train_tokens", *JUDGING, *_OF_ONE_LAUNCH]
        own += ["rope_type"] * bool(self._rope)
        top = [Choice(_GIVEN, {name: value for name, value in self._given.items() if name not in own})]
        if self._lighter:
            why = "As much is trained as fits on the hardware. LoRA extends better with norms and embeddings."
            top.append(Choice(why, self._lighter))
        warm_up = {} if "warmup_steps" in self._given else {"warmup_ratio": 0.1}
        top += [
            self._choice("Each stage warms up, and decays to nothing.", lr_schedule="cosine", **warm_up),
            self._choice(
                "Exercises made of the texts' own tokens reward recall from far back, which prose seldom does.",
                recall_share=0.0 if self._run.distill.teacher_top_k else _RECALL_SHARE,
            ),
        ]
        stages = [self._stage(sizes, number) for number in range(len(sizes))]
        return Recipe(budget, top, self._rope, stages)

    def _stage(self, sizes: list[_Size], number: int) -> list[Choice]:
        (length, rows, tokens), is_last = sizes[number], number == len(sizes) - 1
        is_short = length <= self._reach and not is_last
        why = f"A stage is at most {_GROWTH} times as long as the one before it."
        if is_short or is_last:
            why = (
                "The length asked for."
                if is_last
                else "Short rows are the cheapest way to adapt to the new RoPE."
            )
        choices = [Choice(why, {"name": FINAL if is_last else _name(length), "seq_length": length})]
        choices += [Choice("Keep the RoPE of the stage before.", OWN)] * bool(number)
        if rows:
            steps = f"{tokens // (rows * length):,}"
            why = f"An even share of the budget, in {steps} steps. A stage aims at {_STEPS}, of up to 4M tokens."
            choices.append(Choice(why, {"max_train_tokens": tokens, "global_batch_size": rows}))
        mixture = self._mixture(length, tokens or length, is_short=is_short)
        choices.append(
            Choice(mixture.reason, {"dataset": mixture.dataset, "dataset_weights": mixture.weights})
        )
        choices.append(self._rate(_LAST_RATE if is_last and number else _RATE))
        if is_short:
            why = "The base, with its own RoPE, is the teacher of what short text should give."
            choices.append(self._choice(why, kl_weight=_KL_WEIGHT))
        return choices + self._judging() * is_last

    def _rate(self, usual: float) -> Choice:
        gain = _LORA_GAIN if self._run.lora.lora_rank or self._lighter else 1
        rate, least = float(f"{usual * gain:.2g}"), self._run.schedule.min_lr
        why = unscaled_note(rate) if rate >= least else "No lower than --min-lr."
        return self._choice(why, learning_rate=max(rate, least))

    def _mixture(self, length: int, tokens: int, *, is_short: bool) -> Mixture:
        if not self._data:
            return Mixture(list(self._run.data.dataset), [], "Name your data here, or give --dataset.")
        if self._run.data.dataset_weights:
            return self._data.as_given("The weights that were given to extend.")
        if is_short:
            return self._data.as_given("All documents, cut to this length.")
        return self._data.mixture(length, tokens)

    def _judging(self) -> list[Choice]:
        verdict = Choice(
            "Name long documents that no stage trains on.", {"verdict": list(self._run.watch.verdict)}
        )
        if self._verdict:
            verdict = Choice("The held-out data that was given to extend.", {"verdict": self._verdict})
        elif self._data:
            verdict = Choice(self._data.reason, {"verdict": self._data.verdict})
        gates = [
            f"short_text_loss <= {_SHORT_TEXT_MARGIN} * base",
            f"working_length >= {self._run.data.seq_length}",
        ]
        given = {name: self._given[name] for name in JUDGING if name in self._given and name != "verdict"}
        why = "Short text must stay as good as the base's, and the model must work at the whole length."
        return [verdict, self._choice(why, gate=gates), Choice(_GIVEN, given)]

    def _choice(self, reason: str, **values: Any) -> Choice:
        return Choice(reason, {name: value for name, value in values.items() if name not in self._given})


def _name(length: int) -> str:
    return f"{length // 1024}k" if length % 1024 == 0 else str(length)
