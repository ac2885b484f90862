"""LoRA dropout: its masks, and that every layout has the same ones."""

import pytest
import torch
from torch import nn

import easy_context
from easy_context.models.dropout import Masks, add_dropout
from tests.launching import run_ranks
from tests.tiny import metrics, small_tiles


def dropped(places, *, seed="42 1", module="q_proj", features=256, rate=0.3):
    decoder, masks = nn.ModuleDict({module: nn.ModuleDict({"lora_dropout": nn.ModuleDict()})}), Masks()
    add_dropout(decoder, rate, masks)
    masks.seed, masks.places = seed, places
    ones = torch.ones(1, len(places), features, requires_grad=True)
    output = decoder[module].lora_dropout.default(ones)
    (gradient,) = torch.autograd.grad(output.sum(), ones)
    assert torch.equal(gradient, output)
    return output[0].detach()


def test_masks_drop_the_stated_share_independently():
    places = torch.arange(2000)
    output = dropped(places)
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.7])
    gone = (output == 0).float()
    assert gone.mean() == pytest.approx(0.3, abs=0.003)
    # The spreads of independent draws.
    assert gone.mean(0).std() == pytest.approx((0.21 / 2000) ** 0.5, rel=0.15)
    assert gone.mean(1).std() == pytest.approx((0.21 / 256) ** 0.5, rel=0.1)
    others = [
        gone.roll(1, 0),
        gone.roll(1, 1),
        dropped(places, seed="42 2") == 0,
        dropped(places, module="k") == 0,
    ]
    assert [float((gone * other).mean()) for other in others] == pytest.approx([0.09] * 4, abs=0.003)


def test_a_mask_follows_its_token_and_evaluation_has_none():
    some = torch.tensor([1999, 3, 1000])
    assert torch.equal(dropped(some), dropped(torch.arange(2000))[some])
    assert dropped(some, seed=None).eq(1).all()


def runs(common, cases):
    small_tiles()
    for settings in cases:
        easy_context.train(**common | settings)


def test_every_layout_gives_the_same_run(model, dataset, tmp_path):
    common = {
        "model": model,
        "dataset": dataset,
        "eval_dataset": dataset,
        "seq_length": 37,
        "adam_kernel": "torch",
    }
    common |= {"global_batch_size": 3, "max_train_steps": 3, "learning_rate": 0.01, "lora_rank": 4}
    ring = {
        "parallel_mode": "zigzag_ring_attn",
        "recompute": "all",
        "tiled_mlp": "on",
        "output_dir": tmp_path / "ring",
    }
    whole = {"recompute": "none", "tiled_mlp": "off", "output_dir": tmp_path / "whole"}
    run_ranks(1, runs, common, [whole | {"lora_dropout": 0.5}, {"output_dir": tmp_path / "none"}])
    run_ranks(3, runs, common | {"lora_dropout": 0.5}, [ring | {"stop_at_step": 1}, ring])
    for name, tolerance in {"loss": 1e-5, "grad_norm": 1e-4}.items():
        assert metrics(tmp_path / "ring", name) == pytest.approx(
            metrics(tmp_path / "whole", name), rel=tolerance
        )
    assert metrics(tmp_path / "none", "grad_norm") != pytest.approx(
        metrics(tmp_path / "whole", "grad_norm"), rel=0.01
    )
    last = [metrics(tmp_path / name)[-1]["eval/loss"] for name in ("ring", "whole")]
    assert last[0] == pytest.approx(last[1], rel=1e-5)
    assert '"lora_dropout": 0.5' in next((tmp_path / "whole").rglob("adapter_config.json")).read_text()
