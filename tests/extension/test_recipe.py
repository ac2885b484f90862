"""What `extend --dry-run` writes, keeps and refuses, and the recall exercises that its recipes ask for."""

import random
import re
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from transformers import LlamaConfig

from easy_context import cli
from easy_context.config.extending import Request
from easy_context.config.planning import HardwareConfig
from easy_context.config.resolve import Given
from easy_context.config.stages import resolve_stages
from easy_context.data.recall import PASSAGE, with_exercises
from easy_context.extension import recipe
from easy_context.extension.rates import has_unscaled_rates, with_scaled_rates
from easy_context.extension.recipe import Choice, Recipe
from easy_context.extension.recipe_file import RecipeFile
from easy_context.planner.hardware import cluster_of
from tests.launching import StandingJob
from tests.tiny import assert_refused, flags, random_documents, write_documents


@pytest.fixture(scope="module")
def job():
    with StandingJob(1) as job:
        yield job


@pytest.fixture
def dry(job, model, tmp_path):
    def run(lengths=None, **settings):
        data = write_documents(tmp_path / "data.jsonl", random_documents(lengths)) if lengths else None
        usual = {"model": model, "dataset": data, "seq_length": 512, "output_dir": tmp_path / "run"}
        return job.run_command("extend", "--dry-run", *flags(**usual | settings))

    return run


def stages(tmp_path):
    return resolve_stages(Given.in_file(tmp_path / "run/recipe.yaml"), Given([])).configs


def test_a_7b_model_gets_stages_within_its_budget_and_lora_where_it_must(dry, tmp_path):
    LlamaConfig(max_position_embeddings=4096).save_pretrained(tmp_path / "7b")
    outcome = dry(model=tmp_path / "7b", seq_length="128k", gpu="a100-80gb", num_gpus=8)
    assert outcome.codes == [0] and "No budget was given" in outcome.output and "GPU-hours" in outcome.output
    found = stages(tmp_path)
    assert [one.data.seq_length for one in found] == [2048, 16384, 131072]
    assert 1.99e9 < sum(one.batch.max_train_tokens for one in found) <= 2e9
    assert [one.schedule.learning_rate for one in found] == [1e-5, 1e-5, 5e-6]
    assert not any(one.lora.lora_rank for one in found) and found[-1].output_dir.endswith("/final")

    small = {"gpu": "rtx4090", "num_gpus": 1, "host_memory": 48}
    outcome = dry(model=tmp_path / "7b", seq_length="8k", hours=48, **small)
    assert outcome.codes == [0] and " 2.00 days" in outcome.output, outcome.output
    assert all(one.lora.lora_rank and one.lora.lora_train_norms for one in stages(tmp_path))


def test_long_and_short_documents_are_mixed_and_given_settings_win(dry, tmp_path):
    given = {"learning_rate": 3e-4, "warmup_steps": 1, "rope_theta": 1e6, "global_batch_size": 2}
    outcome = dry([600] * 20 + [100] * 200, max_train_tokens=10_000, **given)
    assert outcome.codes == [0], outcome.output
    first, last = stages(tmp_path)
    assert (first.batch.max_train_tokens, last.batch.max_train_tokens) == (5888, 4096)
    assert [one.split("::")[1] for one in last.data.dataset] == ["min_length=512", "max_length=511"]
    assert last.data.dataset_weights == (0.6, 0.4) and last.watch.verdict[0].endswith("held_out=4")
    assert {(one.schedule.learning_rate, one.schedule.warmup_steps) for one in (first, last)} == {(3e-4, 1)}
    assert first.model.rope_theta == 1e6 and "searches" not in (tmp_path / "run/recipe.yaml").read_text()


def test_an_edited_recipe_stays(dry, tmp_path):
    path = tmp_path / "run/recipe.yaml"
    for budget in (2048, 4096):
        assert dry([3000], max_train_tokens=budget).codes == [0]
        assert sum(one["max_train_tokens"] for one in yaml.safe_load(path.read_text())["stages"]) == budget
    path.write_text(edited := path.read_text().replace("cosine", "linear"))
    assert dry([3000], max_train_tokens=4096, num_gpus=2).codes == [0]
    assert_refused(dry([3000], max_train_tokens=2048), "edited", "--max-train-tokens 4096")
    assert path.read_text() == edited


def test_only_the_rates_that_the_user_has_left_alone_are_scaled_and_only_once(dry, tmp_path):
    assert dry([3000], max_train_tokens=2048).codes == [0]
    edited = re.sub(
        r"learning_rate: 1\S+", "learning_rate: 0.003", (tmp_path / "run/recipe.yaml").read_text()
    )
    assert has_unscaled_rates(edited)
    for least, expected in {0: [3e-3, 2.5e-5], 1e-4: [3e-3, 1e-4]}.items():
        scaled = with_scaled_rates(edited, 0.1, least)
        assert [one["learning_rate"] for one in yaml.safe_load(scaled)["stages"]] == expected
        assert not has_unscaled_rates(scaled)


def test_too_little_data_is_refused_with_its_counts(dry, tmp_path):
    assert_refused(dry([100] * 7), "7 documents", "the longest has 100", "join=folder")
    assert_refused(dry([600]), "1 document", "--verdict")
    assert_refused(dry([3000], max_train_tokens=100), "less than one step")
    assert_refused(dry([3000], max_train_tokens=4096, hours=1), "give one")
    refused = dry([3000], max_train_tokens="1M")
    assert_refused(refused, "1 document", "epochs", "--max-train-tokens")
    assert not (tmp_path / "run/recipe.yaml").exists()
    assert dry([3000], max_train_tokens=refused.output.split()[-1].rstrip(".")).codes == [0]


def test_steps_epochs_and_weights_count_as_repeats_too(dry, tmp_path):
    assert_refused(dry([3000], num_epochs=5), "5.0 epochs")
    assert_refused(dry([3000], max_train_steps=20, global_batch_size=2), "20,480 tokens", "epochs")
    large = write_documents(tmp_path / "large.jsonl", random_documents([600] * 100, seed=1))
    both = {"dataset": [large, tmp_path / "data.jsonl"], "max_train_tokens": 40_960}
    assert_refused(dry(**both, dataset_weights=[1, 9]), "6.1 epochs")


def test_a_source_keeps_its_own_options_and_rope_flags_keep_the_short_stage(dry, tmp_path):
    data = write_documents(tmp_path / "mixed.jsonl", random_documents([600] * 4 + [100] * 400))
    given = {"rope_type": "yarn", "rope_factor": 4, "lora_rank": 2, "min_lr": 1e-3, "max_train_tokens": 2048}
    outcome = dry(dataset=f"{data}::held_out=2,cut_length=1k", **given)
    assert outcome.codes == [0], outcome.output
    first, last = stages(tmp_path)
    assert first.data.seq_length == 128 and first.kl_weight and last.lora.lora_train_norms
    assert [one.split("::")[1] for one in (*last.data.dataset, *last.watch.verdict)] == [
        "cut_length=1k,min_length=512",
        "held_out=2,cut_length=1k,max_length=511",
        "held_out=1,min_length=512",
    ]


def test_the_verdict_is_on_long_documents_that_are_not_trained(dry, dataset, tmp_path):
    data, budget = tmp_path / "data.jsonl", {"max_train_tokens": 512}
    assert_refused(dry([3000], verdict=dataset, **budget), "--verdict", "no document of 512")
    for seen in (data, f"{data}::held_out_end=512"):
        assert_refused(dry([3000], verdict=seen, **budget), "not held out", "1 of its 1 long")
    assert dry([3000], eval_dataset=dataset, **budget).codes == [0]
    assert stages(tmp_path)[-1].watch.verdict == (f"{data}::held_out_end=512",)
    assert_refused(dry([3000], eval_dataset=dataset, gate="far_loss <= nobody", **budget), "no earlier stage")


def test_lora_is_chosen_if_only_the_first_stages_teacher_does_not_fit(model, monkeypatch):
    monkeypatch.setattr(
        recipe, "leanest", lambda job: Mock(fits=lambda: not any(one.has_weights for one in job.teachers))
    )
    given = {"model": str(model), "seq_length": 512, "output_dir": "unused", "dry_run": True}
    chosen = recipe.Recipes(Request.of(Given.in_mapping(given)), cluster_of(HardwareConfig())).usual()
    assert {"lora_rank": 16} in [choice.values for choice in chosen.top]


def test_only_an_edit_of_the_rope_stops_the_search(tmp_path):
    stage = [Choice("Last.", {"name": "final"}), Choice("Why.", {"seq_length": 512})]
    path, best = tmp_path / "recipe.yaml", {"rope_theta": 5.0}
    RecipeFile.of(Recipe("", [], {"rope_type": "yarn", "rope_factor": 4}, [stage]), {"seed": 1}).write(path)
    text = path.read_text()
    for edited in (
        text.replace("\n", "\r\n"),
        text.rstrip(),
        text.split("# Written")[0].rstrip(),
        text + "seed: 2",
    ):
        path.write_bytes(edited.encode())
        RecipeFile.read(path).with_rope(best).write(path)
        found = yaml.safe_load(path.read_text())
        assert {name: found[name] for name in found if "rope" in name} == best
        assert (
            found.get("seed") == yaml.safe_load(edited).get("seed")
            and not RecipeFile.read(path).awaits_search
        )
    for edited in (
        text + "rope_theta: 9",
        text.replace("    seq_length", "    rope_theta: 9\n    seq_length"),
    ):
        path.write_text(edited)
        assert not RecipeFile.read(path).awaits_search


def test_it_starts_a_process_on_each_gpu_and_returns_their_exit_code(monkeypatch):
    def launch(parsed):
        assert (parsed.nproc_per_node, parsed.module, parsed.training_script) == ("4", True, "easy_context")
        assert parsed.training_script_args == command
        raise ChildFailedError("", {n: ProcessFailure(n, 1, code, "") for n, code in enumerate((-15, 2))})

    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.distributed.run.run", launch)
    command = ["extend", *flags(model="m", dataset="d", seq_length="8k", output_dir="o")]
    assert cli.main(command) == 2


@pytest.mark.parametrize("length, share", [(160, 0.1), (1000, 0.1), (1000, 0.4), (40, 0.4)])
def test_exercises_quote_planted_passages_and_only_what_can_be_known_is_a_target(length, share):
    text = np.arange(length) + 5
    ids, targets = with_exercises(text, share, random.Random(0))
    count = int(share * length) // PASSAGE
    body, quotes = ids[: -count * PASSAGE], ids[-count * PASSAGE :].reshape(count, PASSAGE)
    is_target = np.append(True, targets[:-1] >= 0)
    assert len(ids) == length and (targets[:-1] == ids[1:])[is_target[1:]].all() and targets[-1] < 0
    assert body[is_target[: len(body)]].tolist() == text[: length - 2 * count * PASSAGE].tolist()
    planted = body[~is_target[: len(body)]].reshape(count, PASSAGE)
    assert sorted(planted.tolist()) == sorted(quotes.tolist())
    assert is_target[len(body) :].reshape(count, PASSAGE).tolist() == [[False] * 2 + [True] * 14] * count


def test_candidates_count_as_one_exactly_if_transformers_derives_the_same_frequencies():
    from transformers import GPTNeoXConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    from easy_context.extension.candidates import Candidates

    space = Candidates(GPTNeoXConfig(hidden_size=512, num_attention_heads=8), 8192)
    ramps = [one for one in space.first() if one.get("rope_type") == "yarn"]
    pairs = {
        (space.identity(one), tuple(ROPE_INIT_FUNCTIONS["yarn"](space.config(one))[0].tolist()))
        for one in ramps
    }
    assert len(pairs) == len({one[0] for one in pairs}) == len({one[1] for one in pairs}) < len(ramps)
