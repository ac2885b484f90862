"""Whole runs through the S3 server, on hosts that share no disk, against the same runs in a local folder."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from tests.checkpoint.runs import SETTINGS, assert_same_run, during_step, receive
from tests.data.samples import VOCAB_SIZE, save_model
from tests.launching import Job, free_port, run_command, start_command
from tests.reference import exported_weights
from tests.s3_server import SECRET
from tests.sweeps import sampled
from tests.tiny import (
    assert_refused,
    make_model,
    metrics,
    random_documents,
    run_record,
    train_arguments,
    write_documents,
)


def on_a_new_host(parent, beat=0.5, **more):
    """A `before`: this rank gets an empty disk of its own, and short waits."""
    from easy_context.io import urls
    from easy_context.run_folder import lease

    disk = tempfile.mkdtemp(prefix="disk-", dir=parent)
    os.chdir(disk)
    os.environ.update(EASY_CONTEXT_CACHE=disk, **more)
    lease.RENEW_SECONDS, lease._MISSED_BEATS, lease._LOOKS, urls._WAITS = beat, 3, 1, (0.05,) * 5


def kill(job):
    for process in job.processes:
        process.kill()
    return job.wait()


def assert_nothing_leaks_or_stays(s3, output):
    assert SECRET not in output and "/working/" not in output and "Traceback" not in output, output
    files = {key: s3.read(key) for key in s3.keys()}  # noqa: SIM118
    assert not [key for key in files if SECRET.encode() in files[key]]
    # torch's traces and wandb's logs record the path at which they were written.
    assert not [key for key in files if b"/working/" in files[key] and not re.search("/traces/|/wandb/", key)]
    assert not [key for key in files if ".lock" in key or "STOP" in key]


def test_a_run_outlasts_a_kill_errors_a_second_job_a_stop_and_an_outage(
    s3, model, dataset, unbroken, tmp_path
):
    url, new_host = f"{s3.url}/run", partial(on_a_new_host, tmp_path)
    arguments = train_arguments(s3.upload(model, "model"), dataset, url, **SETTINGS)
    reached, go_on, chance = threading.Event(), threading.Event(), random.Random(0)

    def hold_one_upload(method, key):
        if method == "PUT" and key.endswith("step-00000004/rank-00001.safetensors"):
            reached.set()
            go_on.wait(60)
            return "cut"
        return chance.choice([500, 503, "cut", "cut answer"]) if chance.random() < 0.05 else None

    s3.fault = hold_one_upload
    first = start_command(2, *arguments, before=new_host)
    assert reached.wait(60), first.output
    assert_refused(run_command(1, *arguments, before=new_host, check=False), "Another job", url)
    output = kill(first).output
    go_on.set()
    assert "run/checkpoints/step-00000004/manifest.json" not in s3.keys()  # noqa: SIM118

    # The store goes away as step 4 is saved again, and comes back once step 6 has gone by without a save.
    away = threading.Event()

    def outage(method, key):
        if method == "PUT" and "step-00000004" in key:
            away.set()
        return 503 if away.is_set() and "step 6 is not saved" not in second.output else None

    s3.fault = outage
    second = start_command(2, *arguments, before=new_host)
    outcome = second.wait()
    assert outcome.codes == [0, 0], outcome.output
    for words in ("its save was interrupted", "resuming after step 2", "step 6 is not saved", f"is in {url}"):
        assert words in outcome.output
    run = s3.download("run", tmp_path / "copy")
    assert_same_run(run, unbroken[2])
    assert (run_record(run)["output_dir"], run_record(run)["status"]) == (url, "finished")
    assert (run / "report.html").exists() and len(list(run.glob("checkpoints/*"))) == 2
    assert_nothing_leaks_or_stays(s3, output + outcome.output)


@pytest.mark.slow
def test_stages_stop_and_go_on_from_the_url_alone(s3, tmp_path):
    model = make_model(tmp_path / "model", vocab_size=VOCAB_SIZE)
    tokenizer = Path(save_model(tmp_path / "tokenizer"))
    for file in tokenizer.glob("tokenizer*"):
        shutil.copy(file, model)
    (model / "notes.txt").write_text("It comes with the model.")
    data = tmp_path / "data.jsonl"
    data.write_text("".join(f'{{"text": "{"the cat sat on a mat " * n}"}}\n' for n in range(1, 9)))
    long = {"name": "long", "seq_length": 40, "gate": ["loss <= 2 * short"]}
    settings = {
        "stages": [{"name": "short", "seq_length": 20}, long],
        "dataset": str(data),
        "eval_dataset": str(data),
    }
    settings |= {"global_batch_size": 2, "max_train_steps": 2, "learning_rate": 1e-3, "adam_kernel": "torch"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    command = "train", "--config", tmp_path / "run.yaml", "--output-dir"
    run_command(1, *command, tmp_path / "local", "--model", model)

    remote = *command, f"{s3.url}/run", "--model", s3.upload(model, "model")
    s3.upload(b"", "run/STOP")
    stopped = run_command(1, *remote, before=partial(on_a_new_host, tmp_path), check=False)
    assert stopped.codes == [os.EX_TEMPFAIL] and f"the file {s3.url}/run/STOP" in stopped.output, (
        stopped.output
    )
    output = run_command(1, *remote, before=partial(on_a_new_host, tmp_path)).output
    run = s3.download("run", tmp_path / "copy")
    for stage in ("short", "long"):
        assert_same_run(run / stage, tmp_path / "local" / stage)
    names = [{path.relative_to(top) for path in top.rglob("[!.]*")} for top in (run, tmp_path / "local")]
    assert (
        names[0] - {Path("short/checkpoints/step-00000001")} >= names[1]
        and Path("long/notes.txt") in names[0]
    )
    assert run_record(run / "long")["init_from"] == f"{s3.url}/run/short" and "Gate passed" in output
    assert_nothing_leaks_or_stays(s3, stopped.output + output)
    assert not list(tmp_path.glob("disk-*/working/*/*"))


def in_one_process(model, dataset, url, local, parent):
    import easy_context
    from easy_context.cli import main

    on_a_new_host(parent)
    settings = {"model": model, "dataset": dataset, "seq_length": 37, "adam_kernel": "torch"}
    train = partial(easy_context.train, global_batch_size=1, **settings)
    for name in ("model.safetensors", "run.json"):
        with pytest.raises(easy_context.UserError, match=f"{url}/taken-{name}.* {name}"):
            train(output_dir=f"{url}/taken-{name}")
    train(output_dir=f"{url}/dry", dry_run=True)
    here = train(output_dir=parent / "here", init_from=local, max_train_steps=2)
    for steps in (1, 2):  # the second launch replaces the exported model
        there = train(output_dir=f"{url}/next", init_from=f"{url}/first", max_train_steps=steps)
    assert there.output_dir == f"{url}/next" and there.finished
    assert [line["loss"] for line in there.metrics] == [line["loss"] for line in here.metrics]
    train(output_dir=f"{url}/epoch", global_batch_size=8, num_epochs=1, saves_per_epoch=4, keep_checkpoints=9)
    exports = [
        main(["export", f"{url}/next", f"{url}/{name}"]) for name in ("out", "taken-model.safetensors")
    ]
    assert exports == [0, 2]


def test_a_run_starts_from_a_url_trains_on_and_leaves_others_files_alone(
    s3, model, dataset, unbroken, tmp_path
):
    s3.upload(unbroken[2], "first")
    for name in ("model.safetensors", "run.json"):
        s3.upload(b"mine", f"taken-{name}/{name}")
    outcome = Job(1, in_one_process, model, dataset, s3.url, unbroken[2], tmp_path).wait()
    assert outcome.codes == [0], outcome.output
    assert [s3.read(key) for key in s3.keys("taken")] == [b"mine"] * 2 and not s3.keys("dry")
    assert_same_run(s3.download("next", tmp_path / "copy"), tmp_path / "here")
    assert_same_weights(s3.download("out", tmp_path / "out"), tmp_path / "here")
    # The quarters of 44 rows end in rows 11, 22, 33 and 44.
    assert re.findall(r"(\d)/manifest", " ".join(s3.keys("epoch"))) == ["2", "3", "5", "6"]


def assert_same_weights(folder, other):
    torch.testing.assert_close(exported_weights(folder), exported_weights(other), rtol=0, atol=0)


def other_commands(model, dataset, url, local, parent):
    from easy_context import Trainer
    from easy_context.cli import main

    on_a_new_host(parent)
    for step in (1, 2):
        with Trainer(model=model, output_dir=f"{url}/own", seq_length=37, adam_kernel="torch") as own:
            own.forward_backward([{"input_ids": [1, 2, 3]}])
            assert own.step(learning_rate=1e-3)["step"] == step
            own.export(f"{url}/own-model")
    scoring = f"--dataset {dataset} --lengths 20 --output-dir"
    for command, code in [
        (f"export {url}/own {parent}/own-model", 0),
        (f"average {url}/run {url}/run/checkpoints --output-dir {url}/mean", 0),
        (f"average {url}/run {url}/mean --output-dir {url}/run/checkpoints", 2),
        (f"eval-ppl --model {url}/run {scoring} {url}/run/ppl", 0),
        (f"eval-ppl --model {local} {scoring} {parent}/ppl", 0),
        (f"report {url}/run", 0),
        (f"plan --model {url}/run --seq-length 64 --gpu h100 --num-gpus 1", 0),
    ]:
        assert main(command.split()) == code, command


def test_the_other_commands_and_a_trainer_read_and_write_urls(s3, model, dataset, unbroken, tmp_path):
    s3.upload(unbroken[2], "run")
    outcome = Job(1, other_commands, model, dataset, s3.url, unbroken[2], tmp_path).wait()
    assert outcome.codes == [0], outcome.output
    assert_same_weights(s3.download("mean", tmp_path / "mean"), unbroken[2])
    assert_same_weights(s3.download("own-model", tmp_path / "copy"), tmp_path / "own-model")
    assert s3.keys("run/ppl") == ["run/ppl/perplexity.json", "run/ppl/perplexity.png"]
    there, here = s3.read("run/ppl/perplexity.json"), (tmp_path / "ppl/perplexity.json").read_bytes()
    assert json.loads(there)["results"] == json.loads(here)["results"]
    assert b"ppl/perplexity.png" in s3.read("run/report.html")


def killed_at(s3, start, aim, skipped, arrives):
    """Kills a new job during its request that matches `aim`, after `skipped` such requests. Returns its output."""
    (verb, word), reached, is_dead, seen = (
        aim.split(),
        threading.Event(),
        threading.Event(),
        itertools.count(),
    )

    def strike(method, key):
        if method == verb and word in key and next(seen) == skipped:
            reached.set()
            is_dead.wait(60)
            return None if arrives else "cut"

    s3.fault = strike
    job = start()
    deadline = time.monotonic() + 900  # it may have most of the run before it
    while job.processes[0].is_alive() and time.monotonic() < deadline and not reached.wait(0.05):
        pass
    output = kill(job).output
    is_dead.set()
    assert reached.is_set(), output
    return output


@pytest.mark.slow
def test_twenty_kills_each_resumed_on_empty_disks(s3, model, dataset, tmp_path):
    settings = SETTINGS | {"max_train_steps": 60, "save_interval": 1, "keep_checkpoints": 1}
    run_command(2, *train_arguments(model, dataset, tmp_path / "unbroken", **settings))
    arguments = train_arguments(s3.upload(model, "model"), dataset, f"{s3.url}/run", **settings)
    start = partial(start_command, 2, *arguments, before=partial(on_a_new_host, tmp_path, 0.2))
    chance, output = random.Random(0), ""
    in_saves = ["PUT rank-0", "PUT manifest", "PUT metrics", "DELETE step-", "GET step-"] * 3 + ["PUT rank-0"]
    at_the_end = ["PUT run.json", "PUT run/model.safetensors", "PUT run/config.json", "PUT report.html"]
    assert len(in_saves + at_the_end) == 20
    for aim in in_saves + at_the_end:
        output += killed_at(s3, start, aim, chance.randrange(2, 5) * (aim in in_saves), chance.random() < 0.5)
    s3.fault = lambda method, key: None
    last = start().wait()
    assert last.codes == [0, 0], last.output
    run = s3.download("run", tmp_path / "copy")
    assert_same_run(run, tmp_path / "unbroken")
    assert len(set(re.findall(r"resuming after step (\d+)", output))) >= 8
    assert SECRET not in output and (run / "report.html").exists() and len(s3.keys("run/checkpoints")) == 4


@pytest.mark.slow
def test_two_launchers_with_separate_disks_finish_one_run(s3, model, dataset, unbroken, tmp_path):
    arguments = train_arguments(s3.upload(model, "model"), dataset, f"{s3.url}/run", **SETTINGS)
    launchers, port = [], free_port()
    for host in range(2):
        (disk := tmp_path / f"host-{host}").mkdir()
        options = f"--nnodes 2 --node-rank {host} --master-addr 127.0.0.1 --master-port {port}".split()
        command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "easy_context", *arguments]
        own = {"EASY_CONTEXT_CACHE": str(disk), "PYTHONPATH": str(Path.cwd()), "CUDA_VISIBLE_DEVICES": ""}
        launchers.append(subprocess.Popen(command, cwd=disk, env=os.environ | own | {"OMP_NUM_THREADS": "1"}))
    try:
        assert [launcher.wait(240) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    run = s3.download("run", tmp_path / "copy")
    assert_same_run(run, unbroken[2])
    assert metrics(run, "step")[-1] == 8


def stop_and_go_on(cases, url, parent):
    import easy_context

    for name, settings in cases.items():
        common = {"seq_length": 37, "adam_kernel": "torch", "global_batch_size": 2, "max_train_steps": 3}
        train = partial(easy_context.train, **common | settings)
        train(output_dir=parent / name)
        for stop in (2, None):
            on_a_new_host(parent)
            train(output_dir=f"{url}/{name}", stop_at_step=stop)


@pytest.mark.slow
def test_other_kinds_of_run_stop_and_go_on_from_the_url_alone(s3, model, dataset, tmp_path):
    ids = iter(random_documents([6] * 60))
    keys = ("prompt_input_ids", "chosen_input_ids", "rejected_input_ids")
    pairs = write_documents(tmp_path / "pairs.jsonl", [{key: next(ids) for key in keys} for _ in range(20)])
    teacher = s3.upload(make_model(tmp_path / "teacher", seed=1), "teacher")
    cases = {
        "lora": {"lora_rank": 4, "tensorboard": True, "profile": [1], "wandb": "project"},
        "dpo": {"objective": "dpo", "dataset": s3.upload(pairs, "data/pairs.jsonl")},
        "top-k": {"objective": "distill", "teacher": teacher, "teacher_top_k": 5, "kl_weight": 0.1},
        "stream": {"streaming": True, "from_scratch": True},
    }
    given = {"model": s3.upload(model, "model"), "dataset": s3.upload(dataset, "data/documents.jsonl")}
    job = Job(2, stop_and_go_on, {name: given | own for name, own in cases.items()}, s3.url, tmp_path)
    outcome = job.wait(600)
    assert outcome.codes == [0, 0], outcome.output
    for name in cases:
        assert_same_run(s3.download(name, tmp_path / f"copy-{name}"), tmp_path / name)
    for pattern in ("adapter/*.safetensors", "traces/*rank-1.json", "tensorboard/*", "wandb/*/*.wandb"):
        assert any((tmp_path / "copy-lora").glob(pattern)), pattern
    assert outcome.output.count("with the starting weights") == 2  # the resumed run has found its reference
    assert_nothing_leaks_or_stays(s3, outcome.output)


def preempted_on_a_new_host(parent):
    on_a_new_host(parent)
    during_step(3, receive, signal.SIGTERM, rank=1)()


@pytest.mark.slow
def test_a_signal_saves_and_outages_longer_than_the_time_out_end_nothing(
    s3, model, dataset, unbroken, tmp_path
):
    arguments = train_arguments(model, dataset, f"{s3.url}/run", timeout_minutes=0.25, **SETTINGS)
    first = run_command(2, *arguments, before=partial(preempted_on_a_new_host, tmp_path), check=False)
    assert first.codes == [os.EX_TEMPFAIL] * 2, first.output
    began = {}

    def away_at_the_last_save_and_at_the_export(method, key):
        if method == "PUT" and key.endswith(("8/rank-00001.safetensors", "run/model.safetensors")):
            began.setdefault(key, time.monotonic())
        return "cut" if any(time.monotonic() < at + 25 for at in began.values()) else None

    s3.fault = away_at_the_last_save_and_at_the_export
    output = run_command(2, *arguments, before=partial(on_a_new_host, tmp_path)).output
    assert len(began) == 2 and "does not answer" in output
    assert_same_run(s3.download("run", tmp_path / "copy"), unbroken[2])
    assert_nothing_leaks_or_stays(s3, first.output + output)


@pytest.mark.parametrize(
    "mistake", sampled(["no access", "read-only", "no bucket", "no model", "no checkpoint"], 1)
)
def test_a_mistake_in_a_url_is_one_message_before_the_weights(s3, model, dataset, tmp_path, mistake):
    refused = {"no access": ("GET", "HEAD", "PUT"), "read-only": ("DELETE",)}.get(mistake, ())
    s3.fault = lambda method, key: 403 if method in refused else None
    changes, words = {
        "no bucket": ({"output_dir": f"{s3.url}-not/run"}, "no such bucket"),
        "no model": ({"model": f"{s3.url}/nothing"}, f"{s3.url}/nothing"),
        "no checkpoint": ({"init_from": f"{s3.url}/nothing"}, "holds no checkpoint"),
    }.get(mistake, ({}, "credentials"))
    arguments = train_arguments(
        **{"model": model, "dataset": dataset, "output_dir": f"{s3.url}/run"} | changes
    )
    outcome = run_command(2, *arguments, before=partial(on_a_new_host, tmp_path), check=False)
    assert_refused(outcome, words)
    assert outcome.codes == [2, 2] and SECRET not in outcome.output and "Loading" not in outcome.output
