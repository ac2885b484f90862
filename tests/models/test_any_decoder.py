"""Decoders of many kinds, through the real engine, against stock transformers."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import easy_context
from easy_context.cli import main
from tests.launching import run_command, run_ranks
from tests.models.kinds import KINDS, LONGROPE, WRAPPED, load, make_kind
from tests.reference import Reference, exported_weights, mean_loss, pieces, step_rows, whole_documents
from tests.tiny import metrics, random_documents, small_tiles, write_documents

RUN = {"seq_length": 37, "global_batch_size": 3, "max_train_steps": 2, "learning_rate": 1e-3}
RUN |= {"adam_kernel": "torch", "adam_eps": 1e-4, "weight_decay": 0.0}
RING, ULYSSES = {"parallel_mode": "zigzag_ring_attn"}, {"parallel_mode": "ulysses_attn"}
LEAN = {"recompute": "keep-attention", "tiled_mlp": "on"}
LORA = {"lora_rank": 2, "learning_rate": 1e-2}
# One type for each feature. The slow tests run every type in every way.
CASES = [
    ("gpt2", RING | LORA),
    ("gemma2", RING | LEAN),
    ("gemma3", ULYSSES | {"recompute": "all"}),
    ("phi3", RING),
    ("gpt_oss", ULYSSES | LEAN),
    ("mixtral", RING | LEAN | {"router_loss_weight": 0.5}),
    ("deepseek_v3", ULYSSES | LEAN),
    ("qwen3_next", RING | LEAN),
]
WAYS = {
    "ring": (3, RING | LEAN | {"offload_activations": "on"}),
    "LoRA": (2, ULYSSES | LEAN | LORA | {"lora_train_norms": True}),
    "both": (4, {"parallel_mode": "usp_attn", "ring_degree": 2, "recompute": "none"}),
    "auto": (3, {"recompute": "all"}),
}


def train_all(runs):
    small_tiles()
    for settings in runs:
        easy_context.train(**RUN | settings)


def reference_model(kind, folder):
    model = load(kind, folder)
    if kind == "phi3":  # rows of 37 take the long factors, also for their short documents
        rope = LONGROPE | {"short_factor": LONGROPE["long_factor"]}
        model = load(kind, folder, rope_parameters=rope)
    return model


def train_reference(model, steps, settings):
    """Returns the reference, and each step's balancing loss."""
    reference, balances = Reference(model, weight_decay=0.0, eps=RUN["adam_eps"]), []
    for rows in steps:
        extra = 0
        if weight := settings.get("router_loss_weight"):
            ids = [torch.tensor([ids]) for ids, _ in pieces(rows)]
            each = [one.numel() * model(one, output_router_logits=True).aux_loss for one in ids]
            balances.append(sum(each) / sum(one.numel() for one in ids))
            extra = weight * balances[-1]
        reference.update(mean_loss(model, pieces(rows)), (RUN | settings)["learning_rate"], extra)
    return reference, [balance.item() for balance in balances]


def checkpoint_name(adapted, name):
    """Our name for a factor of peft's model. That of experts has their stack in it."""
    owner, _, rest = name.replace(".default", "").partition(".lora_")
    stack = getattr(adapted.get_submodule(owner), "parameter_name", None)
    return f"{owner.replace('.base_layer', '')}{f'.{stack}' * bool(stack)}.lora_{rest}"


def with_adapters(model, out, seed=42):
    """peft's own model of the exported adapter's config, with the weights that the run began with."""
    from easy_context.models.weights import new_weights

    config = peft.LoraConfig.from_pretrained(out / "adapter")
    config.inference_mode, whole, config.modules_to_save = False, config.modules_to_save or [], None
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_A" in name:
            name = checkpoint_name(adapted, name)
            drawn = new_weights({name: parameter.shape}, seed, model.config)(name, 0, parameter.numel())
            parameter.data = drawn.view(parameter.shape)
        elif any(f".{module}." in name for module in whole):
            parameter.requires_grad_()
    return adapted


def assert_exact(kind, settings, model, dataset, out):
    stock = reference_model(kind, model)
    stock = with_adapters(stock, out) if "lora_rank" in settings else stock
    reference, balances = train_reference(stock, step_rows(model, dataset, steps=2), settings)
    reference.assert_matches(out)
    assert [line["router_loss"] for line in metrics(out) if "router_loss" in line] == pytest.approx(
        balances, rel=1e-5
    )

    ids = torch.arange(37)[None]
    exports = [load(kind, out)]
    if "lora_rank" in settings:
        exports.append(peft.PeftModel.from_pretrained(load(kind, model), out / "adapter"))
    for export in exports:
        torch.testing.assert_close(export(ids).logits, stock(ids).logits, atol=1e-3, rtol=0)
    before, after = exported_weights(model), exported_weights(out)
    assert before.keys() == after.keys()
    untouched = [name for name in before if "vis" in name or "e_score_correction_bias" in name]
    assert bool(untouched) == (kind in (*WRAPPED, "deepseek_v3"))
    assert all(torch.equal(before[name], after[name]) for name in untouched)


def run_cases(world, cases, dataset, folder):
    models = {kind: make_kind(folder / kind, kind) for kind, _ in cases}
    runs = [
        settings | {"model": models[kind], "dataset": dataset, "output_dir": folder / f"out-{kind}"}
        for kind, settings in cases
    ]
    run_ranks(world, train_all, runs, timeout=900)
    return {
        kind: (kind, run, run["model"], dataset, run["output_dir"])
        for (kind, _), run in zip(cases, runs, strict=True)
    }


@pytest.fixture(scope="module")
def trained(dataset, tmp_path_factory):
    return run_cases(2, CASES, dataset, tmp_path_factory.mktemp("kinds"))


@pytest.mark.parametrize("kind", [kind for kind, _ in CASES])
def test_one_type_for_each_feature(kind, trained):
    assert_exact(*trained[kind])


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_every_kind(way, dataset, tmp_path, subtests):
    world, settings = WAYS[way]
    balanced = ("gpt_oss", "mixtral", "olmoe", "qwen3_moe", "qwen3_next")
    cases = [
        (kind, settings | {"router_loss_weight": 0.5 * (kind in balanced)}) for kind in [*KINDS, *WRAPPED]
    ]
    for kind, case in run_cases(world, cases, dataset, tmp_path).items():
        with subtests.test(kind):
            assert_exact(*case)


def resume_evaluate_and_plan(run, texts):
    train_all([run])
    model, scores = str(run["output_dir"]), str(run["output_dir"] / "scores")
    assert (
        main(
            ["eval-ppl", "--model", model, "--dataset", str(texts), "--lengths", "30", "--output-dir", scores]
        )
        == 0
    )
    assert main(["plan", "--model", model, "--seq-length", "128", "--num-gpus", "2", "--gpu", "h100"]) == 0


@pytest.mark.parametrize(
    "kind",
    [
        "deepseek_v3",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gemma3", "gpt2", "qwen3_5", "gpt_oss")),
    ],
)
def test_a_run_resumes_on_one_process_and_its_export_is_scored(kind, dataset, tmp_path):
    model, out, documents = make_kind(tmp_path / "model", kind), tmp_path / "out", random_documents([31])
    run = {"model": model, "dataset": dataset, "output_dir": out}
    run_ranks(2, train_all, [run | RING | {"stop_at_step": 1}])
    run_ranks(1, resume_evaluate_and_plan, run, write_documents(tmp_path / "texts.jsonl", documents))
    assert_exact(kind, run, model, dataset, out)
    (result,) = json.loads((out / "scores" / "perplexity.json").read_text())["results"]
    assert result["loss"] == pytest.approx(
        mean_loss(load(kind, out), whole_documents(documents)).item(), rel=1e-5
    )


@pytest.mark.slow
def test_bf16_rounds_no_weight_of_another_modality(dataset, tmp_path):
    cases = [
        (kind, RING | {"precision": "bf16"})
        for kind in ("gemma3", "deepseek_v3", "gpt_oss", "qwen3_next", "gemma2")
    ]
    for kind, _, model, _, out in run_cases(2, cases, dataset, tmp_path).values():
        expected = mean_loss(load(kind, model), pieces(step_rows(model, dataset)[0])).item()
        assert metrics(out, "loss")[0] == pytest.approx(expected, rel=0.01)
        before, after = exported_weights(model), exported_weights(out)
        for name in before:
            kept = "vision" in name or "projector" in name or "e_score" in name
            assert torch.equal(before[name], after[name]) if kept else after[name].dtype == torch.bfloat16
        load(kind, out)


@pytest.mark.slow
def test_from_scratch_starts_as_the_model_does(dataset, tmp_path):
    cases = [
        (kind, {"from_scratch": True, "learning_rate": 1e-6})
        for kind in ("gemma2", "deepseek_v3", "qwen3_next")
    ]
    for kind, *_, out in run_cases(2, cases, dataset, tmp_path).values():
        norm = load(kind, out).model.norm.weight
        assert norm.tolist() == pytest.approx([float(kind == "deepseek_v3")] * 32, abs=1e-4)


def test_a_quantized_model_trains_and_its_export_is_plain(dataset, tmp_path):
    plain, model = (make_kind(tmp_path / name, "qwen3_moe") for name in ("plain", "model"))
    weights, exact = load_file(plain / "model.safetensors"), load_file(plain / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[name + "_scale_inv"], exact[name] = torch.full((1, 1), 1 / 64), weights[name].float() / 64
    for folder, tensors in ((model, weights), (plain, exact)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    runs = [
        way | {"model": model, "dataset": dataset, "output_dir": tmp_path / str(len(way))}
        for way in ({}, LORA)
    ]
    run_ranks(2, train_all, runs)
    for run in runs:
        assert_exact("qwen3_moe", run, plain, dataset, run["output_dir"])


@pytest.mark.slow
def test_real_gpt2_on_a_ring(tmp_path):
    model, documents = "openai-community/gpt2", random_documents([200, 56])
    data = write_documents(tmp_path / "data.jsonl", documents)
    flags = ["--seq-length", 256, "--global-batch-size", 1, "--max-train-steps", 1, "--adam-kernel", "torch"]
    flags += ["--parallel-mode", "zigzag_ring_attn", "--no-dropout", "--output-dir", tmp_path / "out"]
    run_command(2, "train", "--model", model, "--dataset", data, *flags, timeout=600)
    reference = Reference(load("gpt2", model)).train(
        step_rows(model, data, steps=1, rows_per_step=1, seq_length=256)
    )
    print("ours", metrics(tmp_path / "out"), "stock", reference.losses, reference.grad_norms)
    reference.assert_matches(tmp_path / "out")
    load("gpt2", tmp_path / "out")
