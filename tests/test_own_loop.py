"""`easy_context.Trainer` against plain torch and `generate`."""

import copy
import json
import math
import os
import runpy
import signal
import sys
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import easy_context
from easy_context import Trainer, UserError
from easy_context.execution.sampling import draw, filtered
from tests.evals.test_harness import FAMILIES
from tests.evals.words import make_tokenizer
from tests.launching import Job, run_ranks
from tests.models.test_lora import with_peft
from tests.objectives import plain
from tests.reference import Reference, stock_model
from tests.scripts import ROOT
from tests.tiny import make_model, metrics, random_documents, small_tiles, write_documents

RUN = {"seq_length": 48, "adam_kernel": "torch", "parallel_mode": "zigzag_ring_attn"}
LORA = {"lora_rank": 4, "lora_alpha": 12}
RATE = 3e-3
PROMPTS = random_documents([33, 1, 9, 44], seed=7)
STOPS = list(range(0, 97, 9))


def own(items):
    """This process's share, which cuts through every group."""
    return items[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]


def rewarded(groups):
    return [one | {"rewards": [sum(ids) % 5 for ids in one["completions_input_ids"]]} for one in groups]


def flat(groups):
    """One record for each answer."""
    return [
        {
            "input_ids": one["prompt_input_ids"] + ids,
            "labels": [-100] * len(one["prompt_input_ids"]) + ids,
            "old_log_probs": [0] * len(one["prompt_input_ids"]) + log_probs,
            "reward": reward,
            "group": number,
        }
        for number, one in enumerate(groups)
        for ids, log_probs, reward in zip(
            one["completions_input_ids"], one["completions_log_probs"], one["rewards"], strict=True
        )
    ]


def refusal(call, *arguments, **keywords):
    with pytest.raises(UserError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def on_policy_step(trainer):
    groups = rewarded(trainer.sample(PROMPTS, n=3, max_new_tokens=6, stop_token_ids=STOPS))
    trainer.forward_backward([{**one, "completions_log_probs": None} for one in groups])
    return groups, trainer.step(RATE)


def two_steps_and_a_kill(model, folder):
    small_tiles()
    records, found = plain.rollouts(0), {}
    with Trainer(model=model, output_dir=folder / "run", objective="grpo", **RUN) as trainer:
        bad = records[0] | {"reward": math.inf if trainer.rank else 1}
        found["mistakes"] = [
            refusal(trainer.step, RATE),
            refusal(trainer.forward_backward, [records[1], bad]),
            refusal(trainer.forward_backward, [{**records[0], "group": None}]),
            refusal(trainer.log_probs, [[1] * 49]),
            refusal(trainer.sample, [[1, 97]]),
            refusal(trainer.sample, PROMPTS, n=0),
            refusal(trainer.sample, PROMPTS, n=1 + trainer.rank),
            refusal(trainer.adapter_config),
        ]
        with torch.no_grad():
            trainer.forward_backward(own(records[:2] + records[6:8]))
            found["scores"] = trainer.log_probs(own(records))
            found["greedy"] = trainer.sample(own(PROMPTS), max_new_tokens=7, temperature=0, stop_token_ids=[])
            trainer.forward_backward([])
            trainer.forward_backward(records[2:6] + records[8:])
        trainer.step(RATE)
        trainer.forward_backward(plain.rollouts(1, old=False))
        trainer.step(RATE)
        assert stock_model(model).lm_head.weight.numel(), "a reward model must load as it does elsewhere"
        found["weights"] = dict(trainer.weights())
        trainer.export(folder / "exported")
        found["groups"], found["lost"] = on_policy_step(trainer)
        torch.save(found, folder / f"found{trainer.rank}")
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def resumed(model, folder):
    with Trainer(model=model, output_dir=folder / "run", objective="grpo", **RUN) as trainer:
        assert trainer.step_count == 2
        result = on_policy_step(trainer)
        trainer.save()
    assert "closed" in refusal(trainer.save)
    assert "no use for dataset, num_epochs" in refusal(
        Trainer, model=model, output_dir=folder / "other", dataset="a.jsonl", num_epochs=1
    )
    return result


@pytest.fixture(scope="module")
def killed(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-loop")
    outcome = Job(2, two_steps_and_a_kill, model, folder).wait()
    assert outcome.codes == [-signal.SIGKILL] * 2, outcome.output
    assert outcome.output.count("count as drawn from the starting weights") == 1
    return folder, [torch.load(folder / f"found{rank}", weights_only=False) for rank in range(2)]


def test_any_split_gives_plain_torchs_steps_also_after_a_kill_and_on_another_process_count(model, killed):
    folder, (found, _) = killed
    ((groups, line),) = run_ranks(1, resumed, model, folder)
    for now, then in zip(groups, found["groups"], strict=True):
        assert now["completions_input_ids"] == then["completions_input_ids"]
    start, exact = stock_model(model), Reference(stock_model(model))
    steps = [plain.rollouts(0), plain.rollouts(1, old=False), flat(groups)]
    for logged, records in zip(metrics(folder / "run"), steps, strict=True):
        if records is steps[2]:
            sampled = plain.column(records, lambda one, at: one["old_log_probs"][at])
            torch.testing.assert_close(sampled, plain.log_probs(exact.model, records), atol=1e-3, rtol=0)
        plain.assert_close(logged, expected := plain.step(exact, start, records, plain.grpo, RATE))
    plain.assert_close(found["lost"], expected)
    assert line["step"] == 3 and line["ratio"] == pytest.approx(1, abs=1e-5)


def test_each_process_gets_the_scores_and_the_answers_of_its_own_share(model, killed):
    stock, records = stock_model(model), plain.rollouts(0)
    stock.generation_config.eos_token_id = None
    for rank, found in enumerate(killed[1]):
        for record, scores in zip(records[rank::2], found["scores"], strict=True):
            torch.testing.assert_close(scores, plain.log_probs(stock, [record]), atol=1e-5, rtol=1e-5)
        for prompt, group in zip(PROMPTS[rank::2], found["greedy"], strict=True):
            assert group["completions_input_ids"] == [generated(stock, prompt, min(7, 48 - len(prompt)))]
    answers = [
        pair
        for one in found["groups"]
        for pair in zip(one["completions_input_ids"], one["finished"], strict=True)
    ]
    assert all(stops == (ids[-1] in STOPS) and not {*ids[:-1]} & {*STOPS} for ids, stops in answers)
    assert len({len(ids) for ids, _ in answers}) > 2 and len({tuple(ids) for ids, _ in answers}) > 10


def generated(model, prompt, count):
    ids = torch.tensor([prompt])
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].tolist()


def test_the_streamed_weights_are_the_exported_ones(killed):
    folder, by_rank = killed
    for found in by_rank:
        torch.testing.assert_close(
            found["weights"], load_file(folder / "exported/model.safetensors"), atol=0, rtol=0
        )
    assert json.loads((folder / "exported/config.json").read_text())["max_position_embeddings"] == 128


def test_a_mistake_is_raised_on_all_processes(killed):
    first, second = (found["mistakes"] for found in killed[1])
    words = [
        "First call forward_backward",
        "On rank 1: records[1]: 'reward' is inf",
        "records[0]: a reward counts against the mean of its group",
        "49 tokens, and seq_length is 48",
        "prompts[0]: ",
        "n must be 1 or more",
        "Ranks disagree on n",
        "has no adapter",
    ]
    assert first == second
    for message, expected in zip(first, words, strict=True):
        assert expected in message


def test_tokens_are_drawn_by_their_probabilities():
    shares = torch.tensor([0.05, 0.3, 0.0, 0.2, 0.1, 0.02, 0.33])
    seeds = [(5, number) for number in range(4000)]
    for top_k, top_p, kept in [(None, 1, range(7)), (3, 1, [1, 3, 6]), (None, 0.6, [1, 6]), (2, 0.5, [6])]:
        expected = torch.zeros(7).index_copy(0, torch.tensor(kept), shares[list(kept)])
        expected /= expected.sum()
        found = draw(filtered(shares.log().expand(4000, 7), top_k, top_p), seeds).bincount(minlength=7) / 4000
        assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / 4000).sqrt()).all()


def in_two_calls(cases, records):
    small_tiles()
    found = []
    for settings, steps in zip(cases, records, strict=True):
        with Trainer(**RUN | settings) as trainer:
            for one in steps:
                trainer.forward_backward(own(one[:3]))
                trainer.forward_backward(one[3:])
                trainer.step(RATE)
            if "lora_rank" in settings:
                found.append(
                    (dict(trainer.weights(adapter=True)), trainer.adapter_config(), dict(trainer.weights()))
                )
    return found


def assert_adapter_loads(model, folder, adapter, config, merged, exact):
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    whole, records = stock_model(model), plain.rollouts(5)
    whole.load_state_dict(merged)
    for one in (whole, peft.PeftModel.from_pretrained(stock_model(model), folder)):
        torch.testing.assert_close(
            plain.log_probs(one, records), plain.log_probs(exact, records), atol=1e-3, rtol=0
        )


def test_an_adapter_distils_and_is_streamed_alone_or_merged(model, tmp_path):
    teacher = make_model(tmp_path / "teacher", seed=1)
    steps = [plain.without_rewards(plain.rollouts(seed)) for seed in range(2)]
    case = {"model": model, "output_dir": tmp_path / "run", "objective": "distill", "teacher": teacher}
    ((streamed,),) = run_ranks(1, in_two_calls, [case | LORA | {"kl_weight": 0.3}], [steps])
    exact, objective = (
        Reference(with_peft(model, "all-linear")),
        partial(plain.distill, stock_model(teacher), None),
    )
    for line, records in zip(metrics(tmp_path / "run"), steps, strict=True):
        plain.assert_close(
            line, plain.step(exact, stock_model(model), records, objective, RATE, kl_weight=0.3)
        )
    assert_adapter_loads(model, tmp_path / "adapter", *streamed, exact.model)


def with_text(model, folder):
    question = [{"role": "user", "content": "What is it?"}]
    with Trainer(model=model, output_dir=folder, objective="grpo", adam_kernel="torch") as trainer:
        trainer.export()
        groups = trainer.sample(["What is it?", question, {"messages": question}], n=2, max_new_tokens=4)
        again = [trainer.sample([question], n=2, max_new_tokens=4, seed=seed) for seed in (1, 1, 2)]
        trainer.forward_backward([{"prompt": question, "completions": ["A cat.", "No."], "rewards": [1, 0]}])
        trainer.step(RATE)
        trainer.export()
        scores = trainer.log_probs(["Some text.", {"prompt": question, "completion": "No.", "reward": 1}])
        return groups, again, scores


def test_prompts_and_records_as_text_and_messages(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content + eos_token }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained(model := make_model(tmp_path / "model", vocab_size=len(tokenizer)))
    ((groups, again, scores),) = run_ranks(1, with_text, model, tmp_path / "run")
    prompt = tokenizer.decode(groups[0]["prompt_input_ids"])
    assert prompt.strip() == f"user What is it?{tokenizer.eos_token}\nassistant"
    assert all(one["prompt_input_ids"] == groups[0]["prompt_input_ids"] for one in groups)
    assert len({tuple(ids) for one in groups for ids in one["completions_input_ids"]}) == 6
    assert again[0] == again[1] != again[2] and all(len(one) > 1 for one in scores)
    assert json.loads((tmp_path / "run/run.json").read_text())["seq_length"] == 128


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3])
def test_pairs_and_other_layouts_give_the_steps_of_train(world, model, tmp_path):
    prompts, *sides = (random_documents([9 + n + 3 * (not k) for n in range(5)], seed=k) for k in range(3))
    pairs = [
        {"prompt_input_ids": prompt, "chosen_input_ids": chosen, "rejected_input_ids": rejected}
        for prompt, chosen, rejected in zip(prompts, *sides, strict=True)
    ]
    rollouts, yarn = plain.rollouts(0, old=False), {"rope_type": "yarn", "rope_factor": 8.0}
    cases = [
        ({"objective": "dpo"} | yarn, pairs),
        ({"objective": "dpo", "offload": "off"} | LORA | yarn, pairs),
        ({"objective": "grpo", "kl_weight": 0.2, "parallel_mode": "ulysses_attn"} | yarn, rollouts),
        ({"objective": "grpo", "parallel_mode": "auto", "offload": "off"} | LORA, rollouts),
        ({"share_prefixes": True, "z_loss_weight": 0.1, "offload": "off"}, plain.without_rewards(rollouts)),
    ]
    loops = [one | {"model": model, "output_dir": tmp_path / f"loop{n}"} for n, (one, _) in enumerate(cases)]
    run_ranks(world, in_two_calls, loops, [[records] * 2 for _, records in cases])
    whole = {"seq_length": 400, "global_batch_size": 1, "max_train_steps": 2, "learning_rate": RATE}
    runs = [
        RUN
        | one
        | whole
        | {"output_dir": tmp_path / f"run{n}"}
        | {"dataset": write_documents(tmp_path / f"{n}.jsonl", cases[n][1])}
        for n, one in enumerate(loops)
    ]
    run_ranks(1, train_all, runs)
    for n in range(len(cases)):
        for line, expected in zip(metrics(tmp_path / f"loop{n}"), metrics(tmp_path / f"run{n}"), strict=True):
            plain.assert_close(line, {name: expected[name] for name in ("loss", "grad_norm", "tokens")})


def train_all(runs):
    for settings in runs:
        easy_context.train(**settings)


def sample_all(cases, folder):
    from easy_context.execution import kv_cache, sampling

    kv_cache.BLOCK_TOKENS, found = 2, []
    for number, settings in enumerate(cases):
        if number == len(cases) - 1:  # as for a model that no rank can hold
            sampling._has_room_for_weights, sampling._token_bytes = lambda setup: False, lambda setup: 2**40
        with Trainer(**RUN | {"output_dir": folder / str(number), "seq_length": 64} | settings) as trainer:
            found.append(rewarded(trainer.sample(PROMPTS, n=3, max_new_tokens=14, stop_token_ids=STOPS[:5])))
    return found


@pytest.mark.slow
def test_the_samplers_log_probs_are_the_stock_models_with_windows_caps_and_sinks(tmp_path):
    cases = [{"model": make_model(tmp_path / name, name, **sizes)} for name, sizes in FAMILIES.items()]
    cases.append(copy.copy(cases[0]) | {"parallel_mode": "ulysses_attn"})
    first, second = run_ranks(2, sample_all, cases, tmp_path)
    assert first == second
    assert [one["completions_input_ids"] for one in first[0]] == [
        one["completions_input_ids"] for one in first[-1]
    ]
    for case, groups in zip(cases, first, strict=True):
        sampled = plain.column(records := flat(groups), lambda one, at: one["old_log_probs"][at])
        torch.testing.assert_close(
            sampled, plain.log_probs(stock_model(case["model"]), records), atol=1e-4, rtol=0
        )


def at_a_url(model, url, folder, dataset):
    settings = {"model": model, "cache_dir": folder / "cache", "rope_type": "own"} | RUN
    for count in range(2):
        with Trainer(output_dir=url, objective="grpo", **settings) as trainer:
            assert trainer.step_count == count
            on_policy_step(trainer)
            trainer.export()
            trainer.export(folder / "exported")
    settings |= {"dataset": dataset, "global_batch_size": 1, "objective": "distill", "teacher_top_k": 3}
    settings |= {"init_from": url, "teacher": folder / "exported", "output_dir": f"{url}-distilled"}
    easy_context.train(max_train_steps=2, stop_at_step=1, **settings)
    return easy_context.train(max_train_steps=2, **settings).metrics


@pytest.mark.slow
def test_a_trainer_at_a_url_resumes_and_gives_a_later_run_its_start(model, dataset, s3, tmp_path):
    lines, _ = run_ranks(2, at_a_url, model, f"{s3.url}/run", tmp_path, dataset)
    assert [line["step"] for line in lines] == [1, 2]


def laptop_script(folder):
    os.chdir(folder)
    for sys.argv[1:] in (["1", "3"], ["2", "3"]):
        runpy.run_path(str(ROOT / "train_scripts/laptop_grpo.py"))


def test_the_guides_script_runs_and_resumes(tmp_path):
    """A tiny model in a folder of that name stands in for the hub's."""
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(
        make_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", vocab_size=len(tokenizer))
    )
    outcome = Job(2, laptop_script, tmp_path, env={"HF_HUB_OFFLINE": 1}).wait()
    assert outcome.codes == [0, 0] and outcome.output.count("Held-out reward after 1 steps") == 2, (
        outcome.output
    )
    assert metrics(tmp_path / "output/grpo-laptop", "step") == [1, 2]
    assert (tmp_path / "output/grpo-laptop/adapter/adapter_model.safetensors").exists()
