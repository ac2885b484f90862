"""Tries every causal model type of the installed transformers, and writes the tables of docs/reference/models.md.

    python -m benchmarks.model_sweep [TYPE ...]

Each type's default config goes through the checks of a launch. If it is accepted, its shrunken copy then runs on a
real ring and under Ulysses, on two processes, against stock eager attention. With types named, it only prints.
"""

import sys
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import torch.distributed as dist
import torch.multiprocessing
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from easy_context.config.model import ModelConfig
from easy_context.errors import UserError, first_line
from easy_context.models.architecture import remove_dropout
from easy_context.models.causal_lm import CausalLM
from easy_context.models.check import Errors, Trial, check_model
from easy_context.models.costs import ModelCosts
from easy_context.models.rope import apply_rope_settings
from easy_context.parallel.layout import Layout
from easy_context.parallel.mesh import Mesh

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "models.md"
HEADING = "## Every type"
# What published models of these types have, and the defaults leave open or set otherwise.
PUBLISHED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}


@dataclass(frozen=True)
class Result:
    model_type: str
    cause: str | None = None  # of its refusal
    features: str = ""
    errors: tuple[Errors, ...] = ()  # on the ring and under Ulysses

    @property
    def is_wrong(self) -> bool:
        return self.cause is None and not all(errors.exact for errors in self.errors)


def accepted(model_type: str) -> tuple[Trial, str]:
    """The trial that the type's default config passed, and its features. Raises UserError as a launch would."""
    try:
        config = transformers.AutoConfig.for_model(model_type, **PUBLISHED.get(model_type, {}))
    except Exception as error:  # the config classes raise many unrelated types
        raise UserError(f"transformers has no default config for it ({first_line(error):.80})") from error
    dropout = remove_dropout(config)
    apply_rope_settings(config.get_text_config(), ModelConfig(model=model_type))
    model = CausalLM(config, "bf16", on_gpu=False)
    spec, trial = model.spec, check_model(config, model.spec)
    ModelCosts.of(model)
    features = {
        "experts": spec.experts_per_token,
        "gated delta": spec.delta_nets,
        "windows": any(spec.shape.windows),
        "sinks": any("sink" in name for name in model.stored_parameters()),
        "capped attention": any(kind.softcap for kind in spec.shape.kinds),
        "unequal head sizes": spec.shape.unequal_heads,
        "scaled logits": spec.logit_scale != 1,
        "capped logits": spec.logit_cap,
        "head bias": model.lm_head.bias is not None,
        "wrapped": config.get_text_config() is not config,
        "needs `--no-dropout`": dropout,
    }
    return trial, ", ".join(filter(features.get, features))


def sweep(types: list[str]) -> list[Result]:
    """A collective call of two ranks. Each checks every other type alone, and both then run those that passed."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some models' files look for kernels when imported
    meshes, results = [Mesh(Layout(1, 2, 1)), Mesh(Layout(1, 1, 2))], []
    for start in range(0, len(types), 8):
        both: list[Any] = [None, None]
        dist.all_gather_object(both, [_alone(one) for one in types[start : start + 8][dist.get_rank() :: 2]])
        for result, passed in sorted(both[0] + both[1], key=lambda pair: pair[0].model_type):
            errors = _on_meshes(passed, meshes) if passed else ()
            results.append(Result(result.model_type, result.cause, result.features, errors))
            if dist.get_rank() == 0:
                print(_line(results[-1]), flush=True)
    return results


def _on_meshes(trial: Trial, meshes: list[Mesh]) -> tuple[Errors, ...]:
    """Takes a second draw of weights if the first fails, as a launch does.

    On the first draw for Gemma 4's 30 layers, stock transformers' own fp32 gradient is 4e-4 from its float64 one.
    """
    errors = tuple(map(trial.run, meshes))
    if trial.seed == 0 and not all(one.exact for one in errors):
        return _on_meshes(Trial(trial.config, seed=1), meshes)
    return errors


def _alone(model_type: str) -> tuple[Result, Trial | None]:
    try:
        trial, features = accepted(model_type)
        return Result(model_type, features=features), trial
    except UserError as error:
        return Result(model_type, getattr(error, "cause", str(error))), None


def _line(result: Result) -> str:
    if result.cause:
        return f"{result.model_type}: refused: {result.cause}"
    loss, gradient = map(max, zip(*result.errors, strict=True))
    outcome = "WRONG" if result.is_wrong else "exact"
    return f"{result.model_type}: {outcome}, loss {loss:.0e}, gradient {gradient:.0e}"


def tables(results: list[Result]) -> str:
    exact = [one for one in results if not (one.cause or one.is_wrong)]
    by_features, by_cause = defaultdict(list), defaultdict(list)
    for one in exact:
        by_features[one.features or "none of these"].append(one.model_type)
    for one in results:
        if one.cause:
            by_cause[one.cause.partition(" (")[0]].append(one.model_type)
    refused = sum(map(len, by_cause.values()))
    lines = [
        f"{HEADING}\n",
        f"`python -m benchmarks.model_sweep` wrote this section, with transformers {transformers.__version__}.",
        f"Of its {len(results)} causal types, {len(exact)} match stock eager attention on a ring and under Ulysses,",
        "to 1e-5 in loss and 1e-4 in every parameter's gradient.",
        f"{refused} are refused, and {len(results) - len(exact) - refused} are accepted but wrong.",
        "The sweep starts from each type's default config, and a launch checks the config that you give it.",
    ]
    for titles, groups in (
        ("Features | Types that train", by_features),
        ("Cause | Types that are refused", by_cause),
    ):
        lines += [f"\n| {titles} |", "| --- | --- |"]
        lines += [f"| {key} | {', '.join(types)} |" for key, types in sorted(groups.items())]
    return "\n".join(lines) + "\n"


def _rank_main(rank: int, types: list[str], rendezvous: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    results = sweep(types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    if rank == 0 and not types:
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + tables(results))
    dist.barrier()
    sys.exit(any(result.is_wrong for result in results))


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        arguments = sys.argv[1:], f"{folder}/rendezvous"
        torch.multiprocessing.start_processes(_rank_main, arguments, nprocs=2, start_method="fork")


if __name__ == "__main__":
    main()
