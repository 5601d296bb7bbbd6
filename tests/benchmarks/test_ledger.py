"""Counts, at 16 x 512 in bf16. No time is measured here."""

import itertools

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from bench import ledger, models, peers, sft, variants
from fastfeed import AdamW
from tests.gpusim.ledger import Ledger

pytestmark = pytest.mark.kernels


def test_the_ledger_counts_a_known_program():
    with Ledger() as card:
        x = torch.empty(1000, 1000, device="cuda")
        with card.counting() as counts:
            (x @ x.T).view(-1).add_(1)[:1].sum().item()
    assert (counts.launches, counts.bytes, counts.flops) == (3, 5 * 4_000_000 + 8, 2 * 1000**3)
    assert (counts.peak, counts.waits) == (4_000_004, 1)
    assert counts.h100_seconds == pytest.approx(20e6 / 3.35e12, rel=1e-3)  # the product too is bound by memory


@pytest.mark.parametrize(
    ("capability", "traffic", "peak", "launches"),
    [((8, 0), 6.9e9, 0.55e9, 26), ((9, 0), 3.3e9, 1.05e9, 20)],
    ids=["the row kernel, in three chunks", "folded, in one"],
)
def test_the_loss_takes_three_products_little_traffic_and_no_wait(capability, traffic, peak, launches):
    """The floors are what any exact loss must do, so only a ledger that misses work can go below them."""
    counts = ledger.loss("fastfeed", capability=capability)
    flops_a_token_id = 3 * 2 * 8192 * 768
    assert flops_a_token_id * 50257 <= counts.flops <= flops_a_token_id * 50304
    operands = 4 * 768 * (8192 + 50257)  # the hidden states and the weight: read once, and their gradients written once
    assert 2 * operands <= counts.bytes < traffic
    assert counts.peak < peak and counts.waits == 0 and counts.launches <= launches


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ledger.DTYPES.values())
@pytest.mark.parametrize("frozen", [False, True])
def test_the_loss_is_never_above_eager_at_any_size_of_head(dtype, frozen):
    """The grid's corners, and the rows at which one way of working gives way to another."""
    heads = [(576, 32_000), (4096, 32_000), (4096, 32_001), (576, 262_144), (4096, 262_144)]
    for (depth, vocab), rows in itertools.product(heads, (256, 800, 2049, 6200, 8256, 16_384)):
        ours, eager = (ledger.loss(name, rows, vocab, depth, dtype, frozen) for name in ("fastfeed", "eager"))
        assert ours.peak <= 1.02 * eager.peak and ours.bytes <= 1.02 * eager.bytes, (rows, depth, vocab)


@pytest.mark.parametrize("dtype", ledger.DTYPES.values())
def test_llamas_head_takes_under_a_third_of_eagers_peak_and_a_frozen_one_is_not_copied(dtype):
    ours, eager = (ledger.loss(name, 8192, 128_256, 4096, dtype) for name in ("fastfeed", "eager"))
    assert ours.peak < 0.3 * eager.peak
    copies = ledger.loss("fastfeed", 8192, 128_256, 4096, dtype, frozen=True).peak // (2 * 128_256 * 4096)
    assert copies <= (dtype == torch.float32)  # which has to be cast


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize("case", ledger.SPARSE_CASES)
def test_a_fifth_of_the_targets_takes_about_a_fifth_of_the_flops_and_no_wait(case):
    share, waits = ledger.sparse_head_share(case)
    assert 0.15 < share <= 0.27 and waits == 0


@pytest.mark.slow
def test_trls_step_moves_under_half_its_bytes_when_fused_and_on_a_feed_has_no_wait():
    """With two layers and a small vocabulary, so that the head has about the share that it has at full depth."""
    pytest.importorskip("trl")
    sizes = {"num_hidden_layers": 2, "vocab_size": 3200}
    stock, fused, on_a_feed = (sft.step(variant, models.LORA, **sizes) for variant in sft.VARIANTS)
    assert fused.bytes < 0.4 * stock.bytes and fused.launches < 0.45 * stock.launches
    assert stock.masked_tiles > 0 == fused.masked_tiles == on_a_feed.masked_tiles
    assert stock.waits >= fused.waits > on_a_feed.waits == 0 and on_a_feed.flops < fused.flops


def test_options_add_no_pass_to_the_row_kernels_and_a_budget_lowers_the_peak():
    usual, options = (
        ledger.loss("fastfeed", capability=(8, 0)),
        ledger.loss("fastfeed", z_loss=1e-4, return_accuracy=True),
    )
    assert options.flops == usual.flops and options.bytes <= usual.bytes and options.waits == 0
    assert ledger.loss("fastfeed", memory_budget=64 << 20).peak <= min(usual.peak, 0.34e9)


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "most_bytes", "traffic", "launches"),
    [(models.GPT2, 28.36e9, 0.29, 0.55), (models.SMOLLM2, 49.63e9, 0.42, 0.4), (models.QWEN3, 131.4e9, 0.34, 0.34)],
)
def test_a_fused_step_takes_its_share_of_a_stock_ones_bytes_and_launches(name, most_bytes, traffic, launches):
    fused, stock = ledger.step("fused", name), ledger.step("stock", name)
    assert fused.bytes <= min(most_bytes, traffic * stock.bytes) and fused.launches <= launches * stock.launches
    assert fused.waits == 0 and fused.flops == pytest.approx(stock.flops, rel=1e-3)
    if name != models.GPT2 and peers.is_installed("Liger"):
        assert fused.bytes < min(ledger.step(variant, name).bytes for variant in variants.LIGERS)


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(("weights", "traffic"), [(models.BF16, 0.43), (models.LORA, 0.33)])
def test_other_weights_are_counted_as_what_they_are(weights, traffic):
    """16-bit weights are not cast, and frozen ones need two products of the three."""
    fused, stock = (ledger.step(variant, models.SMOLLM2, weights) for variant in ("fused", "stock"))
    usual = ledger.step("fused", models.SMOLLM2)
    assert fused.bytes <= traffic * stock.bytes and fused.waits == 0
    assert fused.bytes < 0.85 * usual.bytes if weights == models.BF16 else fused.flops < 0.75 * usual.flops


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "weights", "rows", "gigabytes", "launches"),
    [
        (models.SMOLLM2, models.LORA, 16, 52, 2100),
        (models.SMOLLM2, models.LORA_DROPOUT, 16, 66, 2700),
        (models.LLAMA_8B, models.LORA, 8, 235, 2100),
    ],
)
def test_lora_costs_little_more_than_the_frozen_model(name, weights, rows, gigabytes, launches):
    counts = ledger.lora_step("fused", name, weights, rows)
    assert counts.bytes <= gigabytes * 1e9 and counts.launches <= launches and counts.waits == 0


@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_an_activation_is_one_launch_each_way_as_on_cuda(activation):
    with Ledger() as card:
        x = torch.empty(1000, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        upstream = torch.empty_like(x)
        with card.counting() as counts:
            torch.autograd.grad(activation(x), x, upstream)
    assert (counts.launches, counts.bytes) == (2, (2 + 3) * 2000)


needs_inductors_names = pytest.mark.skipif(torch.__version__ < "2.14", reason="the count is written for torch 2.14")


@pytest.mark.slow
@needs_inductors_names
def test_a_compiled_chain_is_one_launch_and_a_product_is_its_own():
    from tests.gpusim import inductor

    x, weight = torch.zeros(64, 128, dtype=torch.bfloat16), torch.zeros(128, 32, dtype=torch.bfloat16)
    counts = inductor.count(lambda x, weight: (x.sin().cos() @ weight)[0, 0], x=x, weight=weight.requires_grad_())
    assert counts.launches == 4  # the chain and a product; then the upstream gradient, and a product
    assert counts.flops == 2 * (2 * 64 * 128 * 32)
    assert counts.bytes == pytest.approx(4 * x.nbytes + 2 * weight.nbytes + 3 * 64 * 32 * 2, abs=2)


@pytest.mark.slow
@pytest.mark.model
@needs_inductors_names
def test_each_further_layer_of_a_compiled_model_counts_alike():
    """The ledger traces two layers and three, and takes the rest on trust."""
    two, three, five = (ledger.compiled_layers(models.GPT2, models.FP32, layers) for layers in (2, 3, 5))
    for figure in ("launches", "bytes", "flops"):
        first, second, found = (getattr(counts, figure) for counts in (two, three, five))
        assert first < second and found == pytest.approx(first + 3 * (second - first), rel=0.01)


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(("weights", "ours", "torchs"), [(models.BF16, 28, 20), (models.FP32, 32, 40)])
def test_clipping_and_adamw_take_four_launches_and_move_each_value_once(weights, ours, torchs):
    counts, theirs = (ledger.optimizer_step(models.GPT2, weights, is_ours) for is_ours in (True, False))
    assert (counts.launches, counts.waits) == (4, 0)
    assert [each.bytes / 124_439_808 for each in (counts, theirs)] == pytest.approx([ours, torchs], rel=1e-3)


@pytest.mark.parametrize("limit", [None, 1.0])
def test_no_mixture_of_groups_and_dtypes_takes_more_launches(limit):
    with Ledger() as card:
        dtypes = [torch.float32, torch.bfloat16] * 150
        weights = [torch.zeros(9, dtype=dtype, device="cuda", requires_grad=True) for dtype in dtypes]
        weights[1].grad_dtype = torch.float32
        optimizer = AdamW([{"params": weights[at::3], "lr": at} for at in range(3)], max_grad_norm=limit)
        for weight in weights:
            weight.grad = torch.ones_like(weight, dtype=weight.grad_dtype)
        optimizer.step()
        with card.counting() as counts:
            optimizer.step()
    assert (counts.launches, card.waits) == (4, [])


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "gigabytes", "launches"), [(models.SMOLLM2, 39, 900), (models.QWEN3, 103, 950), (models.GPT2, 27, 480)]
)
def test_a_default_step_on_bf16_weights_meets_its_traffic_with_clipping_and_adamw(name, gigabytes, launches):
    counts = ledger.step(variants.GRAPHED, name, models.BF16, with_optimizer=True)
    assert counts.bytes <= gigabytes * 1e9 and counts.waits == 0
    assert counts.launches < 64 < counts.launches + counts.replayed <= launches


@pytest.mark.parametrize("name", ["fastfeed", pytest.param("fastfeed, a mixture of 8", marks=pytest.mark.slow)])
def test_the_feed_makes_at_most_one_launch_for_eight_batches(name):
    counts = ledger.feed(name)
    assert 0 < counts.launches <= ledger.FEED_STEPS / 8 and counts.waits == 0


def test_the_ledger_counts_attention_tiles_with_and_without_a_mask():
    with Ledger() as card:
        x = torch.empty(2, 3, 300, 64, device="cuda")
        with card.counting() as counts:
            torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            torch.nn.functional.scaled_dot_product_attention(x, x, x, torch.ones(300, 300, device="cuda").bool())
    assert (counts.unmasked_tiles, counts.masked_tiles, counts.largest_square) == (6 * 6, 6 * 9, 300)


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize("shape", ledger.PACKED_SHAPES)
def test_no_packed_shape_takes_more_tiles_than_a_mask_and_long_rows_take_a_quarter(shape):
    chosen, masked = ledger.packed_step(*shape), ledger.packed_step(*shape, hinted=False)
    assert 0 < chosen.tiles <= masked.tiles == masked.masked_tiles and chosen.waits == masked.waits == 0
    if shape == (2, 4096, 300):
        assert 24 * 8192 // 128 < chosen.tiles <= masked.tiles / 4  # 24 heads in all, and each tile on the diagonal
        assert chosen.largest_square < 4096 == masked.largest_square


def test_experts_move_under_half_of_transformers_bytes_outside_the_same_matmuls():
    ours, stock = ledger.experts(is_fused=True), ledger.experts(is_fused=False)
    assert ours.flops == stock.flops == 3 * 2 * (4096 * 8) * (3 * 768 * 2048)
    each_row_once = 2 * (4096 * 8) * (4 * 2048 + 8 * 768)  # what the matmuls read and write has to be moved again
    assert each_row_once < ours.bytes_outside_matmuls < stock.bytes_outside_matmuls / 2
    assert ours.waits == 0


def test_a_7b_model_in_4_bits_takes_no_more_than_unsloths_memory_if_it_offloads_as_unsloth_does():
    pytest.importorskip("bitsandbytes")
    assert 5e9 < ledger.step_in_4_bits(has_graphs=False, offloads=True).peak < 5.8e9
