"""Whole streamed runs."""

import os
import random
import re
import shutil
import signal
import threading
import time

import pytest

from tests.launching import start_command
from tests.stand_in_hub import hub  # noqa: F401
from tests.tiny import (
    assert_refused,
    metrics,
    random_documents,
    run_record,
    train,
    train_arguments,
    write_documents,
)

RUN = {"streaming": True, "shuffle_window": 2, "max_train_steps": None, "max_train_tokens": 12 * 3 * 37 - 1}


def small_windows():
    from easy_context.data import stream

    stream._LEAST_ROWS = 1


def impatient():
    """Also keeps the hub's client on the stand-in: it was imported before the environment was set."""
    import datasets
    import huggingface_hub

    from easy_context.io import hub as hub_module

    small_windows()
    hub_module._WAITS = (0.01,) * 5
    address, constants = os.environ["HF_ENDPOINT"], huggingface_hub.constants
    constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = datasets.config.HF_ENDPOINT = address
    constants.HUGGINGFACE_CO_URL_TEMPLATE = address + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE = datasets.config.HF_DATASETS_CACHE = os.environ["HF_HOME"]
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = False
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False


def slow_on_one_rank():
    """The sixth step's first row takes rank 1 longer than the watchdog and the heartbeat allow."""
    from easy_context.data.streamed_rows import StreamedRows

    small_windows()
    row = StreamedRows.row

    def slow(rows, index):
        time.sleep(25 * (index == 15 and os.environ["RANK"] == "1"))
        return row(rows, index)

    StreamedRows.row = slow


def stopped_while_waiting():
    from easy_context.data.streamed_rows import StreamedRows
    from easy_context.io.console import log
    from easy_context.training import streaming

    small_windows()
    streaming._QUIET_SECONDS = 0.5
    row, announced = StreamedRows.row, threading.Event()

    def stuck(rows, index):
        if index == 15:
            log.addFilter(lambda record: "Waiting for data" not in record.getMessage() or not announced.set())
            announced.wait(60)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        return row(rows, index)

    StreamedRows.row = stuck


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(10):
        write_documents(
            tmp_path / "data" / f"train-{number}.jsonl", random_documents([9, 14, 30, 40], number)
        )
    return tmp_path / "data"


@pytest.mark.parametrize("where", ["local", pytest.param("hub", marks=pytest.mark.slow)])
def test_killed_and_moved_to_three_processes_without_its_cache(model, shards, tmp_path, hub, where):  # noqa: F811
    """The unbroken run is local in both cases."""
    chance, out, cache = random.Random(where), tmp_path / "out", tmp_path / "cache"
    settings = RUN | {"cache_dir": cache, "save_interval": 1}
    train(1, model, shards, tmp_path / "unbroken", before=small_windows, **settings)
    hub.publish("org/corpus", shards)
    hub.fails_every = 4
    env = {"HF_ENDPOINT": hub.address, "HF_HOME": tmp_path / "home"}
    source = shards if where == "local" else "org/corpus"
    for world, step in [(2, chance.randint(4, 5)), (3, chance.randint(8, 9))][: 1 if where == "local" else 2]:
        shutil.rmtree(cache)
        job = start_command(
            world, *train_arguments(model, source, out, **settings), env=env, before=impatient
        )
        while not (out / "metrics.jsonl").exists() or (out / "metrics.jsonl").read_text().count("\n") < step:
            assert all(process.is_alive() for process in job.processes), job.output
            time.sleep(0.01)
        time.sleep(chance.random() / 20)
        for process in job.processes:
            process.kill()
        job.wait()
        time.sleep(0.5)  # the workers notice
    shutil.rmtree(cache)
    train(3, model, source, out, env=env, before=impatient, **settings)
    assert run_record(out)["resumed_from_step"] > 0 and len(metrics(out)) == 12
    assert metrics(out, "batch_hash") == metrics(tmp_path / "unbroken", "batch_hash")
    assert metrics(out, "loss") == pytest.approx(metrics(tmp_path / "unbroken", "loss"), abs=1e-5)
    assert (where == "hub") == any("/resolve/" in request for request in hub.requests)


def test_a_broken_shard_is_named_after_a_save_and_a_resume_needs_no_earlier_one(model, shards, tmp_path):
    with (shards / "train-7.jsonl").open("a") as file:
        file.write("{broken\n")
    out, settings = (
        tmp_path / "out",
        RUN | {"no_shuffle": True, "eval_dataset": shutil.copy(shards / "train-4.jsonl", tmp_path)},
    )
    settings["max_train_tokens"] = 8 * 3 * 37
    outcome = train(2, model, shards, out, before=small_windows, check=False, **settings)
    assert_refused(outcome, "train-7.jsonl, line 5: ", "--skip-bad-records")
    saved = int(re.search(r"saved after step (\d+)", outcome.output)[1])
    assert saved == len(metrics(out)) and outcome.output.count("overlaps the training data") == 1

    (shards / "train-0.jsonl").write_bytes(b"\0" * (shards / "train-0.jsonl").stat().st_size)
    train(1, model, shards, out, before=small_windows, skip_bad_records=True, **settings)
    assert (run_record(out)["resumed_from_step"], len(metrics(out))) == (saved, 8)


@pytest.mark.slow
def test_a_wait_for_data_is_announced_and_is_no_hang(model, shards, tmp_path):
    outcome = train(2, model, shards, tmp_path / "out", before=slow_on_one_rank, timeout_minutes=0.3, **RUN)
    assert outcome.output.count("Waiting for data") == 1


def test_a_stop_is_heard_during_a_wait_for_data(model, shards, tmp_path):
    outcome = train(1, model, shards, tmp_path / "out", before=stopped_while_waiting, check=False, **RUN)
    assert outcome.codes == [os.EX_TEMPFAIL], outcome.output
    assert re.search("Waiting for data.*saved after step 5 ", outcome.output, re.DOTALL), outcome.output


@pytest.mark.parametrize("streaming", [False, True])
def test_a_held_out_share_is_scored_and_no_other_entry_trains_on_it(model, shards, tmp_path, streaming):
    sources = [f"{shards}::held_out=0.3", f"{shards}::min_length=2"]
    settings = {"streaming": streaming, "dataset_weights": [1, 1], "eval_interval": 1}
    outcome = train(1, model, sources, tmp_path / "out", **settings)
    assert all(loss > 0 for loss in metrics(tmp_path / "out", "eval/loss"))
    assert "overlaps the training data" not in outcome.output
