"""Whole runs whose documents are dealt by cost, against the reference."""

import pytest

import easy_context
from easy_context.parallel.balance import Balancer
from tests.launching import run_ranks
from tests.reference import Reference, step_rows, stock_model
from tests.sweeps import sampled
from tests.tiny import make_model, metrics, random_documents, run_record, train, write_documents

RUN = {
    "seq_length": 400,
    "global_batch_size": 3,
    "max_train_steps": 3,
    "learning_rate": 1e-3,
    "adam_kernel": "torch",
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    lengths = [401, 390, 250, 170, 120, 90, *range(2, 60, 2)]
    return write_documents(tmp_path_factory.mktemp("mixed") / "data.jsonl", random_documents(lengths))


def runs(common, cases):
    """For each case, the group sizes that its passes used on this rank."""
    used, schedule = [], Balancer.schedule

    def watched(balancer, lengths):
        made = schedule(balancer, lengths)
        used[-1] |= {made.layouts[level].sequence for level in made.layout_of}
        return made

    Balancer.schedule = watched
    for settings in cases:
        used.append(set())
        easy_context.train(**RUN | common | settings)
    return used


@pytest.mark.parametrize(("world", "window"), sampled([(2, None), (3, 50), (4, None)], 1))
def test_auto_is_even_and_changes_nothing(world, window, mixed, tmp_path):
    model = make_model(tmp_path / "model", "mistral", sliding_window=window, max_position_embeddings=400)
    cases = {
        "default": {},
        "small passes": {"batch_size": 1, "global_batch_size": 3, "recompute": "all"},
        "whole": {"parallel_mode": "data_parallel", "batch_size": 1},
    }
    settings = [one | {"output_dir": tmp_path / name} for name, one in cases.items()]
    used, *_ = run_ranks(world, runs, {"model": model, "dataset": mixed}, settings)
    reference = Reference(stock_model(model)).train(step_rows(model, mixed, seq_length=400))
    for name in cases:
        reference.assert_matches(tmp_path / name)
        assert metrics(tmp_path / name, "batch_hash") == metrics(tmp_path / "whole", "batch_hash")
    assert used[0] >= {1, world} and used[2] == {1}
    assert run_record(tmp_path / "default")["parallel_mode"] == "auto"
    assert sum(metrics(tmp_path / "default", "imbalance")) < sum(metrics(tmp_path / "whole", "imbalance"))
    assert max(metrics(tmp_path / "default", "imbalance")) < 1.05


def some_layers_recomputed_and_sums_on_the_device():
    import dataclasses

    from easy_context.planner import choice

    levels = choice._memory_levels
    changes = {"recompute": "keep-attention", "whole_layers": 1, "gradients_on_gpu": True}
    choice._memory_levels = lambda *arguments: [dataclasses.replace(levels(*arguments)[0], **changes)]


def test_options_that_only_gpus_choose_are_exact(model, dataset, tmp_path):
    settings = {"parallel_mode": "ulysses_attn", "batch_size": 1}
    train(2, model, dataset, tmp_path, before=some_layers_recomputed_and_sums_on_the_device, **settings)
    Reference(stock_model(model)).train(step_rows(model, dataset)).assert_matches(tmp_path)
    assert [run_record(tmp_path)[name] for name in ("whole_layers", "gradients_on_gpu")] == [1, True]


def test_compiled_kernels_are_exact_on_a_ring(model, dataset, tmp_path):
    outcome = train(2, model, dataset, tmp_path, parallel_mode="zigzag_ring_attn", compile="on", timeout=900)
    assert "failed its self-check" not in outcome.output and run_record(tmp_path)["compile"]
    Reference(stock_model(model)).train(step_rows(model, dataset)).assert_matches(tmp_path)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [({}, 12), ({"parallel_mode": "auto"}, 12), ({"parallel_mode": "auto", "sequence_parallel_size": 2}, 6)],
    ids=str,
)
def test_rows_per_step_stay_those_of_the_release(settings, rows, model, dataset, tmp_path):
    counts = {"global_batch_size": None, "batch_size": 2, "gradient_accumulate_every": 3}
    assert (
        f" {rows} rows of 37" in train(2, model, dataset, tmp_path, dry_run=True, **counts, **settings).output
    )
