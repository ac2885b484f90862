from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from easy_context.data.packing.trees import Trees
from easy_context.errors import UserError
from easy_context.parallel import attention
from easy_context.parallel.attention import attend
from easy_context.parallel.balance import Balancer
from easy_context.parallel.kernels.flash import TORCH_FLASH
from easy_context.parallel.kernels.piecewise import CPU_FLASH
from easy_context.parallel.layout import Layout
from easy_context.parallel.mesh import Mesh
from easy_context.parallel.sharding import Segment, shard_lengths
from tests.launching import run_ranks
from tests.parallel.reference import (
    Case,
    PlainCosts,
    attended,
    error_of,
    numbered_batch,
    reference,
    sharded,
    worst_error,
)
from tests.sweeps import sampled

EXACT = 1e-13  # float64 rounding
ROWS = [[[16]], [[5, 7, 11]], [[1]], [[61], [3, 40, 1, 2], [2]]]
HEADS = [(8, 2), (6, 6), (6, 2), (9, 3), (4, 1)]
CASES = [Case(rows=rows, heads=heads, kv_heads=kv_heads) for rows in ROWS for heads, kv_heads in HEADS]
CASES += [Case(rows=ROWS[-1], window=window) for window in (1, 2, 5, 8, 17, 40, 60, 61)]
CASES += [replace(case, keep_heads=True) for case in CASES[15:21]]


def on_layout(layout, function, *args):
    return run_ranks(layout.world, _with_mesh, layout, function, *args)


def _with_mesh(layout, function, *args):
    return function(Mesh(layout), *args)


def errors(mesh, cases):
    # Replicas get different numbers, so that a transfer between two of them would show.
    return [worst_error(replace(case, seed=mesh.replica), mesh) for case in cases]


SHAPES = [(1, 1, 1), (1, 2, 1), (1, 3, 1), (1, 4, 1), (1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 2, 2), (2, 2, 1)]


@pytest.mark.parametrize(
    "shape",
    sampled([(shape,) for shape in SHAPES], 0, 2, 5, 7, 8),
    ids=str,
)
def test_every_layout_matches_float64(shape):
    for found in on_layout(Layout(*shape), errors, CASES):
        assert [case for case, error in zip(CASES, found, strict=True) if error > EXACT] == []


def test_all_three_dimensions_at_once():
    assert max(map(max, on_layout(Layout(2, 2, 2), errors, CASES[15:23]))) < EXACT


def random_steps(shapes):
    """Real schedules of random documents, with random heads, windows and room."""
    world = dist.get_world_size()
    meshes = [Mesh(Layout(world // (ring * ulysses), ring, ulysses)) for ring, ulysses in [(1, 1), *shapes]]
    random, worst, most_segments = np.random.default_rng(world), 0.0, 0
    for seed in range(20):
        lengths = np.exp(random.uniform(0, 4.6, random.integers(1, 14))).astype(int)
        heads, kv_heads = HEADS[seed % 5]
        window = [None, int(random.integers(1, 50))][seed % 2]
        case = Case([lengths.tolist()], heads, kv_heads, window=window, seed=seed, keep_heads=seed % 3 == 0)
        room = int(meshes[-1].layout.tokens_per_rank(lengths).max() + random.integers(60))
        schedule = Balancer(tuple(mesh.layout for mesh in meshes), room, PlainCosts()).schedule(
            Trees.of(lengths)
        )
        if seed % 4 == 3:  # however unwise: any group, and all in one pass
            levels = random.integers(len(meshes), size=len(lengths))
            groups = random.integers([meshes[level].layout.data for level in levels])
            schedule = replace(schedule, layout_of=levels, group_of=groups, pass_of=0 * levels)
        tensors, held = case.tensors(), torch.zeros(lengths.sum())
        expected = reference(case, tensors)
        for dealt in schedule.passes(dist.get_rank()):
            batch = numbered_batch(dealt, meshes, lengths)
            places, found = attended(case, tensors, batch.segments, batch.places)
            worst, most_segments = (
                max(worst, error_of(places, found, expected)),
                max(most_segments, len(dealt)),
            )
            held[places] += 1
        dist.all_reduce(held)
        assert held.eq(1).all()
    return worst, most_segments


@pytest.mark.parametrize(
    "shapes", sampled([[(3, 1)], [(1, 2), (2, 2)], [(2, 1), (1, 4)], [(1, 2), (3, 2)]], 0, 1), ids=str
)
def test_documents_on_groups_of_several_sizes_in_one_pass_match_float64(shapes):
    worst, segments = zip(*run_ranks(np.prod(shapes[-1]), random_steps, shapes), strict=True)
    assert max(worst) < EXACT and max(segments) == len(shapes) + 1


def transfers(mesh):
    counts = []
    for keep_heads in (False, True):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            worst_error(Case(keep_heads=keep_heads), mesh)
        counts.append(exchange.call_count)
    return counts


def test_kept_heads_spare_a_third_of_ulysses_transfers():
    assert on_layout(Layout(1, 1, 2), transfers) == [[12, 8]] * 2


def errors_in_small_rounds(mesh):
    cases = [Case(rows=[[20, 44]], heads=heads, kv_heads=kv_heads, window=30) for heads, kv_heads in HEADS]
    found = []
    for most in (1, 2):
        with mock.patch.object(attention, "ROUND_ELEMENTS", most * 64 // mesh.layout.ring * 8):
            found += errors(mesh, cases)
    return max(found)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 2)], ids=str)
def test_heads_in_several_rounds_give_the_same(shape):
    assert max(on_layout(Layout(*shape), errors_in_small_rounds)) < EXACT


def edited_document(mesh):
    case = Case(rows=[[5, 7, 11]])
    before, after = case.tensors(), case.tensors()
    for tensor in after:
        tensor[5:12] += 1
    (places, old), (_, new) = sharded(case, before, mesh), sharded(case, after, mesh)
    changed = torch.stack([(a != b).flatten(1).any(1) for a, b in zip(old, new, strict=True)]).any(0)
    return places[changed].tolist()


def test_editing_one_document_leaves_the_others_unchanged():
    changed = on_layout(Layout(1, 3, 1), edited_document)
    assert sorted(place for places in changed for place in places) == list(range(5, 12))


def distant_scores(mesh):
    case, found = Case(rows=[[32]], dtype=torch.float32, scale=1.0), []
    for peak in (slice(0, 4), slice(12, 16)):
        q, k, v, dout = case.tensors()
        q[..., 0], k[..., 0] = 10, 0
        k[peak, :, 0] = 20
        found.append(worst_error(case, mesh, tensors=[q, k, v, dout]))
    return max(found)


def test_scores_200_apart_in_different_blocks():
    # An fp32 score near 200 is itself rounded by 8e-6, and dq sums such errors times a key of 20.
    assert max(on_layout(Layout(1, 4, 1), distant_scores)) < 1e-4


def bf16_squared_errors(mesh):
    case = Case(rows=[[512]], head_dim=32, dtype=torch.bfloat16, scale=32**-0.5)
    places, found = sharded(case, case.tensors(), mesh)
    exact = reference(case, case.tensors())
    return [
        float((a - b[places]).square().sum() / b.square().sum()) for a, b in zip(found, exact, strict=True)
    ]


def test_bf16_error_does_not_grow_with_the_ring():
    one, two, four = (
        torch.tensor(on_layout(Layout(1, ring, 1), bf16_squared_errors)).sum(0).sqrt() for ring in (1, 2, 4)
    )
    assert (four < torch.finfo(torch.bfloat16).eps).all()
    # Any ring rounds once more than one kernel call does: each block, and then their sum.
    assert (two < 1.25 * one).all() and (four < 1.25 * one).all() and (four < 1.05 * two).all()


def recomputed(mesh):
    case = Case(rows=[[30, 11]], heads=6)
    segment, places, _ = shard_lengths(case.rows, mesh)
    q, k, v, dout = (tensor[places] for tensor in case.tensors())
    inputs = [tensor.transpose(0, 1).contiguous().requires_grad_() for tensor in (q, k, v)]
    forbidden, kept, runs = mock.Mock(side_effect=AssertionError), [], []

    def layer(*tensors):
        runs.append(bool(kept))
        q, k, v = (tensor.transpose(0, 1) * 2 for tensor in tensors)
        if not kept:
            out, lse = attend(q, k, v, [segment], CPU_FLASH, scale=0.3)
            kept.append((out.detach(), lse))
            return out.sin()
        with mock.patch.multiple(dist, all_to_all_single=forbidden, batch_isend_irecv=forbidden):
            kernel = replace(CPU_FLASH, forward=forbidden)
            return attend(q, k, v, [segment], kernel, scale=0.3, known=kept.pop())[0].sin()

    plain = torch.autograd.grad(layer(*inputs), inputs, dout)
    from_known = torch.autograd.grad(layer(*inputs), inputs, dout)
    checkpointed = torch.autograd.grad(checkpoint(layer, *inputs, use_reentrant=False), inputs, dout)
    return runs, all(map(torch.equal, plain * 2, from_known + checkpointed))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 2)], ids=str)
def test_a_known_result_spares_attention_and_transfers_in_recomputation(shape):
    for runs, same in on_layout(Layout(*shape), recomputed):
        assert runs == [False, True, False, True] and same


def on_meta(tokens, heads, kv_heads, kernel):
    segment = Segment(Mesh(Layout(1, 1, 1)), [Trees.of([tokens])], torch.device("meta"))
    q, k, v = (
        torch.empty(tokens, count, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    )
    out, _ = attend(q, k, v, [segment], kernel, scale=0.1)
    torch.autograd.grad(out, (q, k, v), torch.empty_like(out))


@pytest.mark.parametrize("kv_heads", [32, 1])
def test_no_kernel_gets_a_tensor_that_spans_2_to_the_31_elements(kv_heads):
    forward, backward = mock.Mock(wraps=TORCH_FLASH.forward), mock.Mock(wraps=TORCH_FLASH.backward)
    on_meta(2**20, 32, kv_heads, replace(TORCH_FLASH, forward=forward, backward=backward))
    assert sum(call.args[0].numel() for call in backward.call_args_list) == 2**32
    for call in forward.call_args_list + backward.call_args_list:
        assert all(tensor.is_contiguous() and tensor.numel() < 2**31 for tensor in call.args[:-2])


def test_a_single_head_that_large_is_refused():
    with pytest.raises(UserError, match="larger ring"):
        on_meta(2**24, 1, 1, TORCH_FLASH)
