"""`extend` and `search-rope` from end to end, against stock transformers and an unbroken run."""

import copy
import json
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
import yaml

from easy_context.config.data import DataConfig
from easy_context.config.model import ModelConfig
from easy_context.data.cache.corpus import Documents, load_documents
from easy_context.evals.probes import Probes, probed_corpora, solved
from easy_context.models.rope import apply_rope_settings
from tests.checkpoint.test_remote_runs import assert_nothing_leaks_or_stays, on_a_new_host
from tests.evals.test_harness import OFFLINE, write_tasks
from tests.evals.words import make_tokenizer, sentences
from tests.launching import StandingJob, run_command
from tests.reference import exported_weights, stock_model
from tests.tiny import assert_refused, flags, make_model, metrics
from tests.training.test_stages import signal_in_step

LENGTH = 512


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(make_model(folder / "model", vocab_size=len(tokenizer), num_hidden_layers=1))
    (folder / "book.txt").write_text(sentences(600))
    return {"model": folder / "model", "dataset": folder / "book.txt", "seq_length": LENGTH}


def command(inputs, output_dir, **settings):
    usual = {"max_train_tokens": 2048, "adam_kernel": "torch", "verdict_samples": 2, "save_interval": 1}
    return ["extend", *flags(**inputs | usual | settings, output_dir=output_dir)]


@pytest.fixture(scope="module")
def job():
    with StandingJob(1) as job:
        yield job


@pytest.fixture(scope="module")
def unbroken(job, inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    outcome = job.run_command(*command(inputs, folder, ignore_gates=True))
    assert outcome.codes == [0], outcome.output
    return folder


def read(path):
    return json.loads(path.read_text())


def probes(inputs, seed, trained, **lengths):
    data = DataConfig(dataset=(f"{inputs['dataset']}::held_out_end={LENGTH}",), seq_length=LENGTH)
    tokenizer = make_tokenizer()
    documents = load_documents(data, model=str(inputs["model"]), vocab_size=len(tokenizer), trained=trained)
    return Probes(documents, tokenizer, vocab_size=len(tokenizer), seed=seed, longest=LENGTH, **lengths)


def with_rope(base, settings):
    config = copy.deepcopy(base.config)
    apply_rope_settings(config, ModelConfig(model="m", **settings))
    model = type(base)(config).eval()
    model.load_state_dict(base.state_dict())
    return model


@torch.no_grad()
def stock_figures(model, probe, positions=None):
    ids = torch.from_numpy(probe.ids)[None]
    logits = model(ids, torch.ones_like(ids), positions).logits[0]
    losses = np.append(0, torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:], reduction="none"))
    text = losses[probe.text]
    return text[: probe.window].mean(), text[-probe.window :].mean(), losses[probe.answers[0][2]].mean()


def test_the_verdict_agrees_with_stock_transformers(inputs, unbroken):
    verdict, held_out = read(unbroken / "final/gate.json")["verdict"], probes(inputs, 0, False, shortest=128)
    for name, folder in {"": unbroken / "final", "base": inputs["model"]}.items():
        model = stock_model(folder)
        assert [one["length"] for one in verdict[name]] == [128, 256, 512]
        for one in verdict[name]:
            expected = np.mean(
                [stock_figures(model, held_out.draw(n, one["length"])) for n in (0, 1)], axis=0
            )
            assert [one["short"], one["far"], *one["copy"]] == pytest.approx(expected, rel=1e-5)
    for page in (unbroken / "report.html", unbroken / "final/README.md"):
        text = page.read_text()
        assert "its base up to" in text and f"{verdict[''][-1]['far']:.2f}" in text
        assert "Loss by position" in text and "by length and depth" in text


def test_the_search_agrees_with_stock_transformers_and_its_best_is_trained(inputs, unbroken):
    found, seen = read(unbroken / "rope.json"), probes(inputs, 42, True, shortest=128)
    rounds = [one["round"] for one in found["candidates"]]
    assert found["retrieval_probes"] == [], "random weights cannot copy"
    assert (
        rounds.count("final") == 2
        and rounds.count("spread") > len(rounds) / 2
        and (unbroken / "rope.png").exists()
    )
    base = stock_model(inputs["model"])
    for candidate in found["candidates"]:
        model, is_spread = with_rope(base, candidate["settings"]), candidate["round"] == "spread"
        drawn = [
            seen.draw(n, 256 if is_spread else LENGTH) for n in range(1 + (candidate["round"] != "whole"))
        ]
        positions = [torch.from_numpy(one.spread_positions(LENGTH))[None] for one in drawn]
        expected = np.mean(
            [stock_figures(model, *both)[:2] for both in zip(drawn, positions, strict=True)], axis=0
        )
        assert [candidate["short_loss"], candidate["far_loss"]] == pytest.approx(expected, rel=1e-5)
        assert all(one[0, -1] == LENGTH - 1 for one in positions)
        if candidate["settings"] == found["best"]:
            assert (
                stock_model(unbroken / "final").config.rope_parameters.items()
                >= model.config.rope_parameters.items()
            )
    assert found["best"] == found["candidates"][0]["settings"]
    assert yaml.safe_load((unbroken / "recipe.yaml").read_text()).items() >= found["best"].items()


def test_the_rates_follow_the_size_of_the_weights(inputs, unbroken):
    matrices = [one for one in stock_model(inputs["model"]).parameters() if one.dim() > 1]
    gain = np.median([one.std().item() for one in matrices]) / 0.02
    assert gain > 5
    for stage, published in {"128": 1e-5, "final": 5e-6}.items():
        assert max(metrics(unbroken / stage, "lr")) == pytest.approx(published * gain, rel=0.05)


def test_probes_hold_no_token_that_the_run_adds(inputs):
    data, size = DataConfig(dataset=(str(inputs["dataset"]),), add_tokens=("hills.",)), len(make_tokenizer())
    documents = Documents(probed_corpora(data, str(inputs["model"]), size))
    drawn = Probes(documents, None, vocab_size=size, shortest=128, longest=LENGTH, seed=0).draw(0, LENGTH)
    assert documents.tokens(0).max() == size > drawn.ids.max()


def test_no_end_token_comes_between_a_probes_text_and_its_questions(inputs):
    held_out, end = probes(inputs, 0, False, shortest=128), make_tokenizer().eos_token_id
    assert held_out._documents.tokens(0)[-1] == end and end not in held_out.draw(0, LENGTH).ids


def test_a_token_that_the_model_cannot_write_does_not_hide_that_it_copies(inputs):
    probe = probes(inputs, 0, False, shortest=LENGTH).draw(0, LENGTH)
    losses, copies = np.full(LENGTH, 20.0), [one for one in probe.answers if one[0] == "copy"]
    for _, _, asked in copies:
        losses[asked] = 0.5
    losses[[copies[0][1][0], copies[0][2][0]]] = 900
    scored = np.flatnonzero(probe.read(whole=True)[1] >= 0) + 1
    assert solved(probe.result({"loss": losses[scored]}, whole=True)) == ["copy"]


def kill_in_search():
    from easy_context.distributed.journal import Journal

    add = Journal.add

    def add_and_die(self, *arguments):
        add(self, *arguments)
        if len(self.results) == 9:
            os.kill(os.getpid(), signal.SIGKILL)

    Journal.add = add_and_die


def test_kills_and_other_process_counts_change_nothing(job, inputs, unbroken, tmp_path):
    arguments = command(inputs, tmp_path, ignore_gates=True)
    killed = run_command(1, *arguments, before=kill_in_search, check=False)
    assert killed.codes == [-signal.SIGKILL] and not (tmp_path / "rope.json").exists()
    (journal,) = tmp_path.glob(".progress-*")
    assert len(journal.read_text().strip().splitlines()) == 9
    killed = run_command(2, *arguments, before=partial(signal_in_step, signal.SIGKILL, 4), check=False)
    assert -signal.SIGKILL in killed.codes and len(metrics(tmp_path / "128")) == 3, killed.output
    assert job.run_command(*arguments).codes == [0]
    recipes = [(one / "recipe.yaml").read_text().split("# Written by")[0] for one in (tmp_path, unbroken)]
    assert recipes[0].replace(str(tmp_path), str(unbroken)) == recipes[1]
    for stage in ("128", "final"):
        assert metrics(tmp_path / stage, "batch_hash") == metrics(unbroken / stage, "batch_hash")
        assert metrics(tmp_path / stage, "loss") == pytest.approx(metrics(unbroken / stage, "loss"), rel=1e-4)
    torch.testing.assert_close(
        *(exported_weights(one / "final") for one in (tmp_path, unbroken)), atol=2e-4, rtol=0
    )
    assert not list(tmp_path.rglob(".progress-*"))


def test_at_a_url_the_recipe_the_search_and_the_stages_go_on_from_new_hosts(s3, inputs, unbroken, tmp_path):
    url, new_host = f"{s3.url}/run", partial(on_a_new_host, tmp_path)
    arguments = command(inputs | {"model": s3.upload(inputs["model"], "model")}, url, ignore_gates=True)
    output = run_command(1, *arguments, "--dry-run", before=new_host).output
    assert s3.keys("run") == ["run/recipe.yaml"] and f"Edit {url}/recipe.yaml" in output
    output += run_command(2, *arguments, "--stop-at-step", 2, before=new_host).output
    assert_refused(run_command(1, *arguments, "--seed", 1, before=new_host, check=False), url, "been run")
    last = run_command(1, "train", "--config", f"{url}/recipe.yaml", "--ignore-gates", before=new_host).output
    run = s3.download("run", tmp_path / "copy")
    assert (
        "resuming after step 2" in last
        and read(run / "rope.json")["best"] == read(unbroken / "rope.json")["best"]
    )
    for stage in ("128", "final"):
        assert metrics(run / stage, "loss") == pytest.approx(metrics(unbroken / stage, "loss"), rel=1e-4)
    assert "its base up to" in (run / "report.html").read_text() and not list(run.rglob(".progress-*"))
    assert_nothing_leaks_or_stays(s3, output + last)


def test_a_finished_run_is_judged_again_and_keeps_its_recipe(job, inputs, unbroken, tmp_path):
    recipe, steps = (unbroken / "recipe.yaml").read_text(), metrics(unbroken / "final")
    assert_refused(
        job.run_command(*command(inputs, unbroken, max_train_tokens=4096)), "2048", "4096", "been run"
    )
    failed = job.run_command(*command(inputs, unbroken, gate="far_loss <= 0.5 * base"))
    assert_refused(failed, "failed its gate", "more tokens at the full length")
    assert "Scoring" not in failed.output

    tasks = write_tasks(tmp_path / "tasks", [{"text": "rain", "choices": ["falls", "run"], "answer": ""}])
    judged = partial(command, inputs, unbroken, eval_tasks="choose", eval_include_path=tasks)
    assert_refused(job.run_command(*judged(gate="choose/f1 >= 0"), env=OFFLINE), "choose/acc")
    outcome = job.run_command(*judged(gate="choose/acc >= 0 * base"), env=OFFLINE)
    assert outcome.codes == [0] and "Gate passed: choose/acc" in outcome.output, outcome.output
    assert set(read(unbroken / "final/gate.json")["tasks"]) == {"", "base"}
    assert (unbroken / "recipe.yaml").read_text() == recipe and metrics(unbroken / "final") == steps


@pytest.mark.parametrize(
    "family, sizes",
    [
        ("gpt_neox", {"rotary_pct": 0.5}),
        ("gemma3_text", {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_search_rope_on_partial_layered_and_scaled_bases(job, inputs, tmp_path, family, sizes):
    tokenizer = make_tokenizer()
    base = make_model(tmp_path / "base", family, vocab_size=len(tokenizer), **sizes)
    tokenizer.save_pretrained(base)
    settings = inputs | {
        "model": base,
        "dataset": f"{inputs['dataset']}::held_out_end={LENGTH}",
        "samples": 1,
    }
    outcome = job.run_command("search-rope", *flags(**settings, output_dir=tmp_path))
    assert outcome.codes == [0], outcome.output
    probe = probes(inputs, 42, True, shortest=128).draw(0, LENGTH)
    for candidate in read(tmp_path / "rope.json")["candidates"][:3]:
        expected = stock_figures(with_rope(stock_model(base), candidate["settings"]), probe)[:2]
        assert [candidate["short_loss"], candidate["far_loss"]] == pytest.approx(expected, rel=1e-5)
