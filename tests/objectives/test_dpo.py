"""Whole DPO runs against plain torch: two stock models, and every answer after its own copy of the prompt."""

import copy
import json
import math
import os
import random
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch

import easy_context
from easy_context import UserError
from tests import reference
from tests.checkpoint.runs import assert_same_run, during_step, receive
from tests.launching import run_ranks
from tests.models.kinds import load, make_kind
from tests.models.test_lora import with_peft
from tests.reference import Reference, stock_model
from tests.tiny import (
    assert_refused,
    metrics,
    random_documents,
    run_record,
    small_tiles,
    train,
    write_documents,
)

RUN = {"objective": "dpo", "seq_length": 70, "global_batch_size": 3, "max_train_steps": 3}
RUN |= {"learning_rate": 1e-3, "adam_kernel": "torch"}
NAMES = ("prompt_input_ids", "chosen_input_ids", "rejected_input_ids")


def make_pairs(path, count, seed):
    """Every third pair's answers begin alike."""
    chance, pairs = random.Random(seed), []
    for number in range(count):
        lengths = chance.randint(1, 40), chance.randint(1, 12), chance.randint(1, 12), 2 * (number % 3 == 0)
        prompt, chosen, rejected, opening = random_documents(lengths, seed=1000 * seed + number)
        pairs.append((prompt, opening + chosen, opening + rejected))
    return write_documents(path, [dict(zip(NAMES, pair, strict=True)) for pair in pairs]), pairs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", 14, seed=1)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return make_pairs(tmp_path_factory.mktemp("held-out") / "pairs.jsonl", 7, seed=2)


def log_prob(model, prompt, answer):
    log_probs = model(torch.tensor([prompt + answer]), use_cache=False).logits[0].log_softmax(1)
    return log_probs[range(len(prompt) - 1, len(prompt + answer) - 1), answer].sum()


def dpo(model, start, pairs, beta=0.1, normalize=False, nll_weight=0.0):
    figures = []
    for prompt, *answers in pairs:
        now = [log_prob(model, prompt, answer) for answer in answers]
        chosen, rejected = (
            beta * (own - log_prob(start, prompt, answer).detach()) / (len(answer) if normalize else 1)
            for own, answer in zip(now, answers, strict=True)
        )
        loss = -torch.sigmoid(chosen - rejected).log() - nll_weight * now[0] / len(answers[0])
        margin = chosen - rejected
        wins = margin > 0.0001  # as docs/reference/metrics.md defines the accuracy
        figures.append(torch.stack([loss, chosen, rejected, margin, wins, now[0] > now[1]]))
    names = (
        "loss",
        "rewards/chosen",
        "rewards/rejected",
        "rewards/margins",
        "rewards/accuracies",
        "chosen_likelier",
    )
    return dict(zip(names, torch.stack(figures).mean(0), strict=True))


def pairs_by_step(model, data, steps=3):
    """The rows say which pairs a step has. The pairs themselves are taken from the file."""
    by_chosen = {tuple(prompt + chosen): (prompt, chosen, rejected) for prompt, chosen, rejected in data[1]}
    rows = reference.step_rows(model, data[0], steps=steps, seq_length=70, objective="dpo")
    return [[by_chosen[tuple(ids)] for ids, _ in list(reference.pieces(step))[::2]] for step in rows]


def assert_matches(folder, exact, steps, held_out=None, rate=1e-3, **options):
    start, lines = copy.deepcopy(exact.model), metrics(folder)
    assert len(lines) == len(steps)
    for line, pairs in zip(lines, steps, strict=True):
        figures = dpo(exact.model, start, pairs, **options)
        exact.update(figures["loss"], rate)
        assert {name: line[name] for name in figures} == pytest.approx(
            {name: value.item() for name, value in figures.items()}, rel=1e-4, abs=1e-5
        )
    assert metrics(folder, "grad_norm") == pytest.approx(exact.grad_norms, rel=1e-4)
    for name, value in dpo(exact.model, start, held_out, **options).items() if held_out else ():
        assert lines[-1][f"eval/{name}"] == pytest.approx(value.item(), rel=1e-4, abs=1e-5), name


def runs(cases):
    small_tiles()
    for settings in cases:
        easy_context.train(**RUN | settings)


def test_three_steps_on_a_ring_of_three_match_plain_torch_also_with_options(model, data, held_out, tmp_path):
    settings = {"model": model, "dataset": data[0], "eval_dataset": held_out[0]}
    plain = {"parallel_mode": "zigzag_ring_attn", "batch_size": 1, "output_dir": tmp_path}
    options = {"dpo_beta": 2.0, "dpo_length_normalize": True, "dpo_nll_weight": 0.3}
    run_ranks(3, runs, [settings | plain, settings | options | {"output_dir": tmp_path / "options"}])
    expected, options = (
        (pairs_by_step(model, data), held_out[1]),
        {"beta": 2.0, "normalize": True, "nll_weight": 0.3},
    )
    assert_matches(tmp_path, Reference(stock_model(model)), *expected)
    assert_matches(tmp_path / "options", Reference(stock_model(model)), *expected, **options)
    first, *_, last = metrics(tmp_path)
    assert (
        first["loss"] == pytest.approx(math.log(2))
        and first["ppl"] is None
        and last["eval/loss"] == last["eval/dpo_loss"]
    )
    assert "Reward margin" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_lora_and_a_hybrid_match_plain_torch(model, data, held_out, tmp_path):
    hybrid = make_kind(tmp_path / "model", "olmo_hybrid")
    common = {"model": model, "dataset": data[0], "eval_dataset": held_out[0]}
    cases = {
        "lora": {"lora_rank": 4, "lora_alpha": 12, "learning_rate": 1e-2, "parallel_mode": "ulysses_attn"},
        "hybrid": {"model": hybrid, "parallel_mode": "data_parallel", "batch_size": 1},
    }
    run_ranks(3, runs, [common | case | {"output_dir": tmp_path / name} for name, case in cases.items()])
    expected = pairs_by_step(model, data), held_out[1]
    assert_matches(tmp_path / "lora", Reference(with_peft(model, "all-linear")), *expected, rate=1e-2)
    assert_matches(tmp_path / "hybrid", Reference(load("olmo_hybrid", hybrid)), *expected)


class DuringReference:
    """For `before`: the first rank gets a signal once two chunks of the reference are stored."""

    def __init__(self, ending):
        self.ending = ending

    def __call__(self):
        from easy_context.distributed.journal import Journal

        add = Journal.add

        def hooked(journal, key, result):
            add(journal, key, result)
            if len(journal.results) == 2 and os.environ["RANK"] == "0":
                receive(self.ending)

        Journal.add = hooked


def test_a_killed_run_ends_bit_identical_also_with_a_damaged_reference(model, data, held_out, tmp_path):
    settings = RUN | {"max_train_steps": 6, "save_interval": 2, "eval_dataset": held_out[0]}
    settings |= {"parallel_mode": "zigzag_ring_attn"}

    def launch(folder="killed", world=2, **more):
        return train(world, model, data[0], tmp_path / folder, **settings | more)

    total = int(launch("unbroken").output.partition("Scoring ")[2].split()[0])
    assert launch(before=DuringReference(signal.SIGKILL), check=False).codes[0] == -signal.SIGKILL
    outcome = launch(before=during_step(4, receive, signal.SIGKILL), check=False)
    assert f"Scoring {total - 6} rows" in outcome.output and outcome.codes[0] == -signal.SIGKILL
    shutil.copytree(tmp_path / "killed", tmp_path / "moved")
    (stored,) = (tmp_path / "killed").glob("reference-*.txt")
    stored.write_text(stored.read_text().replace("[-", "[-1", 1)[:-5])
    assert "with the starting weights" in launch().output
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")
    assert metrics(tmp_path / "killed")[-1]["eval/loss"] == metrics(tmp_path / "unbroken")[-1]["eval/loss"]

    assert "Scoring" not in launch("moved", 3, parallel_mode="ulysses_attn").output
    moved, unbroken = (metrics(tmp_path / name, "loss") for name in ("moved", "unbroken"))
    assert moved == pytest.approx(unbroken, rel=1e-4)


def test_a_stop_is_heard_while_the_reference_is_computed(model, data, tmp_path):
    outcome = train(1, model, data[0], tmp_path, before=DuringReference(signal.SIGTERM), check=False, **RUN)
    assert outcome.codes == [os.EX_TEMPFAIL] and not metrics(tmp_path)
    train(1, model, data[0], tmp_path, **RUN)
    assert_matches(tmp_path, Reference(stock_model(model)), pairs_by_step(model, data))


@contextmanager
def first_rank_alone():
    torch.distributed.barrier()
    yield torch.distributed.get_rank() == 0
    torch.distributed.barrier()


def staged(settings, root):
    """The second stage stops, loses its reference, and is then made longer."""
    easy_context.train(settings | {"output_dir": root})
    with first_rank_alone() as is_first:
        if is_first:
            (stored,) = (root / "tune").glob("reference-*.txt")
            stored.unlink()
            (root / "extend" / "checkpoints").rename(root / "away")
    settings["stages"][1]["max_train_steps"] = 3
    with pytest.raises(UserError, match="needs the weights that the run began with"):
        easy_context.train(root / "tune" / "resolved.yaml", max_train_steps=3, gate=["dpo_loss < 5"])
    with first_rank_alone() as is_first:
        if is_first:
            (root / "away").rename(root / "extend" / "checkpoints")
    easy_context.train(settings | {"output_dir": root})


def test_as_a_stage_the_reference_is_the_stage_before(model, dataset, data, held_out, tmp_path):
    tune = {
        "name": "tune",
        "objective": "dpo",
        "dataset": str(data[0]),
        "seq_length": 70,
        "max_train_steps": 1,
    }
    tune |= {"eval_dataset": [str(held_out[0]), str(dataset)], "gate": ["dpo_loss < 5", "loss <= 2 * extend"]}
    settings = RUN | {"objective": "nll", "model": model, "dataset": dataset, "seq_length": 37}
    run_ranks(2, staged, settings | {"stages": [{"name": "extend"}, tune]}, tmp_path)
    exact = Reference(stock_model(model)).train(reference.step_rows(model, dataset))
    exact.grad_norms.clear()
    start = copy.deepcopy(exact.model)
    assert_matches(tmp_path / "tune", exact, pairs_by_step(model, data))
    last, checks = metrics(tmp_path / "tune")[-1], json.loads((tmp_path / "tune/gate.json").read_text())
    expected = pytest.approx(dpo(exact.model, start, held_out[1])["loss"].item(), rel=1e-4)
    assert last["eval/dpo_loss"] == expected and checks["figures"][""]["dpo_loss"] == expected
    assert (
        last["eval/loss"] == last[f"eval/loss/{dataset}"] > 3
        and run_record(tmp_path / "tune")["objective"] == "dpo"
    )


def test_what_cannot_be_dpo_is_refused(model, data, dataset, tmp_path):
    with pytest.raises(UserError, match="cannot stream"):
        easy_context.train(model=model, dataset=data[0], output_dir=tmp_path, objective="dpo", streaming=True)
    with pytest.raises(UserError, match=r"does not measure rewards/margin\. .* rewards/margins"):
        easy_context.train(
            RUN, model=model, dataset="a", eval_dataset="b", output_dir=tmp_path, gate="rewards/margin > 0"
        )
    train(1, model, data[0], tmp_path, **RUN, stop_at_step=1)
    assert_refused(
        train(1, model, data[0], tmp_path, **RUN, dpo_beta=0.2, check=False), "--dpo-beta 0.1", "0.2"
    )
    assert "no effect" in train(1, model, dataset, tmp_path / "nll", dpo_beta=0.2, dry_run=True).output


@pytest.mark.slow
def test_smollm_learns_to_prefer_the_chosen_answer_of_held_out_pairs(tmp_path):
    things = [
        "apple",
        "river",
        "chair",
        "cloud",
        "tiger",
        "piano",
        "bread",
        "candle",
        "garden",
        "window",
        "bottle",
        "mountain",
        "pencil",
    ]
    places = ["kitchen", "forest", "attic", "harbour", "library"]
    records = [
        {
            "prompt": f"The {thing} is in the {place}. Where is the {thing}?",
            "chosen": f"Arr, matey, it be in the {place}.",
            "rejected": f"The {thing} is in the {place}.",
        }
        for thing in things
        for place in places
    ]
    source = f"{write_documents(tmp_path / 'pairs.jsonl', records)}::held_out=0.25"
    settings = RUN | {"seq_length": 160, "global_batch_size": 1, "max_train_steps": 12, "learning_rate": 2e-5}
    train(
        1,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        source,
        tmp_path / "out",
        **settings,
        precision="fp32",
        timeout=900,
    )
    first, *_, last = metrics(tmp_path / "out")
    assert first["before"]["eval/chosen_likelier"] < 0.2 and last["eval/chosen_likelier"] > 0.8
    assert last["eval/rewards/accuracies"] > 0.9
