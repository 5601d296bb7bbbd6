"""Every kernel through its real launch code, at production sizes, on tensors that hold no memory."""

import importlib
import itertools
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from fastfeed.backends.operands import (
    Activation,
    BatchFormat,
    Blend,
    Block,
    Branch,
    Corpus,
    Field,
    Folded,
    LossOptions,
    Masker,
    Norm,
    Samples,
)
from fastfeed.backends.updates import Updates
from fastfeed.feed.tokens.gather import PACKED, PAIR, UNPACKED
from fastfeed.kernels import (
    adamw,
    columns,
    convolution,
    dropout,
    experts,
    fp8,
    gate,
    gather,
    mixing,
    norm,
    order,
    rotary,
    softmax_matmul,
    targets,
)
from fastfeed.loss import linear, logits
from fastfeed.models.ops.norm import WIDEST, WIDEST_WITH_BIASES
from tests.gpusim.driver import TARGETS, access_widths, compiling_for, spilled_bytes
from tests.support.processes import ROOT

pytestmark = pytest.mark.kernels

BLOCK = Block(12345, 10**6, 0, 64, 16, 16, 10**6)
EDGES = [0, 1, 16, 2**31, 2**63 - 1]


def meta(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_op(op, *arguments, **options):
    """The op's real body: meta tensors would otherwise go to its shape function."""
    options = LossOptions(backend="triton", **options)._asdict()
    op._opoverload.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **options)


def tokens(block, corpus, samples, outputs, pad):
    gather.gather(order.shuffle(block, torch.device("meta")), corpus, samples, BatchFormat(outputs, pad, -pad))


def rows(block=BLOCK, pad=0):
    tokens(block, Corpus(meta(2**32, dtype=torch.int16)), Samples(10**6, 512, 512), UNPACKED, pad)


def stream_pairs(block=BLOCK, pad=0):
    tokens(block, Corpus(meta(2**32, dtype=torch.int32)), Samples(10**6, 2048, 2049), PAIR, pad)


def documents(block=BLOCK, pad=0, packed=False):
    corpus = Corpus(meta(2**32, dtype=torch.int16), meta(2**29, dtype=torch.uint8))
    tables = [meta(10**7), meta(10**7, dtype=torch.int32)]
    tables += [meta(10**6 + 1), meta(10**7, dtype=torch.int32), 7] if packed else []
    tokens(block, corpus, Samples(10**6, 512, 0, *tables), PACKED if packed else UNPACKED, pad)


def packs(block=BLOCK, pad=0):
    documents(block, pad, packed=True)


def interleaving(block=BLOCK, pad=0):
    count = 1 + pad % 17  # of sources and of phases
    return mixing.interleave(
        block._replace(epoch=pad % 33 if block.samples < 2**31 else 0),
        Blend(meta(count, 4), meta(count), *[meta(count, count)] * 2),
    )


def mixture(block=BLOCK, pad=0):
    chosen = interleaving(block, pad)
    samples = Samples(10**6, 512, 0, meta(10**7), meta(10**7, dtype=torch.int32))
    gather.gather(chosen, Corpus(meta(2**32, dtype=torch.int16)), samples, BatchFormat(UNPACKED, pad, -pad))


def dense_columns(block=BLOCK, pad=0):
    index = order.shuffle(block, torch.device("meta"))
    field = Field(meta(2**32, dtype=torch.int16), None, 240_000, 240_000, bias=pad)
    columns.take(meta(block.steps, block.rows * 240_000, dtype=torch.int16), field, index, None)


def masked_columns(block=BLOCK, pad=0):
    out, index, lengths = meta(block.steps, block.rows * 48), meta(block.steps, block.rows), meta(block.steps)
    for values in (meta(2**32, dtype=torch.int16), None):
        columns.take(out, Field(values, meta(10**7), 1, 512, bias=pad, pad=pad), index, lengths)
    columns.mask(out, out, Masker(meta(30_522, dtype=torch.uint8), pad, pad, -pad), index, lengths, block.key)


def head(count=8192, ignore=-100, dtype=torch.bfloat16, vocab=50257, options=False):
    hidden, weight = meta(count, 768, dtype=torch.float32), meta(vocab, 768, dtype=torch.float32)
    bias, weights = (meta(size, dtype=torch.float32) if options else None for size in (vocab, count))
    targets = meta(count + 1)[count % 2 :][:count]
    extras = {"label_smoothing": 0.1, "z_loss": 1e-4, "return_accuracy": True, "softcap": 30.0, "logit_scale": 0.5}
    extras["return_entropy"] = True
    run_op(
        linear.op,
        hidden,
        weight,
        bias,
        targets,
        bias,
        weights,
        weights,
        [],
        [True, True, options],
        dtype,
        None,
        None,
        False,
        ignore_index=ignore,
        **extras if options else {},
    )


def head_fp16_with_options():
    head(dtype=torch.float16, vocab=128_256, options=True)


def head_fp32():
    head(dtype=torch.float32)


def plain_logits(count=8192, ignore=-100):
    for weights in (None, meta(count, dtype=torch.float32)):
        run_op(
            logits.op,
            meta(count, 50257, dtype=torch.bfloat16),
            meta(count),
            None,
            weights,
            weights is not None,
            ignore_index=ignore,
        )


def one_norm(count, width, dtype, has_biases=False, has_branch=True, also_without_norm=False):
    stream, short, vector = (
        meta(count, width, dtype=dtype),
        meta(count, width, dtype=torch.bfloat16),
        meta(width, dtype=dtype),
    )
    bias = vector if has_biases else None
    branch = Branch(short.dtype, bias, 0.1 * has_biases, meta(1) if has_biases else None) if has_branch else None
    form = Norm(vector, bias, 1e-5, has_biases, 0.0, short.dtype)
    norm.forward(stream, short if has_branch else None, branch, form)
    norm.backward(stream, stream, short, branch, form, (True, has_biases, has_biases), dtype)
    if also_without_norm:
        norm.forward(stream, short, branch, None)
        norm.backward(None, stream, None, branch, None, (False, False, True), dtype)


def norms(count=8192):
    one_norm(count, 768, torch.float32, has_biases=True, also_without_norm=True)
    one_norm(count, 576, torch.float32)
    one_norm(count, 128, torch.bfloat16, has_branch=False)


def widest_norms(count=8192):
    one_norm(count, WIDEST_WITH_BIASES, torch.float32, has_biases=True)
    one_norm(count, WIDEST, torch.float32)


def activations(count=8192):
    x, bias = meta(count, 3072, dtype=torch.bfloat16), meta(3072, dtype=torch.float32)
    for kind in Activation:
        case = (kind, x, None, x, None) if kind is Activation.SILU else (kind, x, bias, None, None)
        gate.forward(*case)
        gate.backward(*case, x, None if case[2] is None else bias.dtype)


def expert_rows(count=4096):
    places, half = meta(count, 8), meta(8 * count, 1536, dtype=torch.bfloat16)[:, :768]
    rows = experts.spread(meta(count, 2048, dtype=torch.float32), places, torch.bfloat16)
    experts.collect(rows, places, torch.bfloat16)
    case = Activation.SILU, half, None, half, meta(8 * count, dtype=torch.bfloat16)
    gate.backward(*case, gate.forward(*case), None)


def rotations(count=8192):
    for heads, width, dtype, is_normed in ((9, 64, torch.bfloat16, False), (32, 128, torch.float32, True)):
        given = [meta(2, count, each, width, dtype=dtype).transpose(1, 2) for each in (heads, heads // 3, heads // 3)]
        angles = meta(1, count, width, dtype=torch.float32)
        norms = [Norm(meta(width, dtype=dtype), None, 1e-6, False, 0.0, dtype)] * 2 * is_normed
        rotary.forward(given, angles, angles, norms, torch.bfloat16)
        rotary.backward(given, angles, angles, norms, dtype, given[: len(norms)], dtype if is_normed else None)


def wide_rotations(count=8192):
    query, angles = (
        meta(2, count, 8, 512, dtype=torch.bfloat16).transpose(1, 2),
        meta(1, count, 512, dtype=torch.bfloat16),
    )
    norms = [Norm(meta(512, dtype=torch.bfloat16), None, 1e-6, False, 0.0, torch.bfloat16)]
    rotary.backward([query], angles, angles, norms, torch.bfloat16, [query], torch.bfloat16)


def convolutions(count=8192):
    x, weight, bias = (meta(*shape, dtype=torch.bfloat16) for shape in ((2, count, 6144), (6144, 4), (6144,)))
    case = x, weight, bias, meta(2, count, dtype=torch.int32), True
    convolution.forward(*case)
    convolution.backward(*case, x, torch.bfloat16)


def adapter_dropouts(count=8192):
    branch, rows = Branch(torch.bfloat16, None, 0.05, meta(1)), meta(count, 576, dtype=torch.bfloat16)
    dropout.run(rows, branch, 3, None)
    dropout.run(meta(3, count, 576, dtype=torch.bfloat16), branch, 3, rows)


def fp8_rows(count=8192):
    for width in (4096, 57_344):
        fp8.quantize(meta(count, width, dtype=torch.bfloat16))


def adamw_steps(count=2, kinds=(torch.float32, torch.bfloat16)):
    for moments in kinds:
        loss_scale = meta(dtype=torch.float32) if moments == torch.bfloat16 else None
        given = Updates(torch.device("meta"), True, moments, loss_scale, loss_scale, groups=[None] * count)
        given.uploaded, given.chunks = meta(count * 17), 7 * count
        adamw.step(given, adamw.norms(given) if loss_scale is None else None, 1.0)


def folded_head(count=8192, vocab=50257, tiles=softmax_matmul.LARGE, gradients=(True, False)):
    hidden, weight, out = (meta(*shape, dtype=torch.bfloat16) for shape in ((count, 768), (vocab, 768), (count, 50304)))
    losses = meta(count, dtype=torch.float32)
    with mock.patch.object(softmax_matmul, "_tiles_for", lambda device: (tiles, 132)):
        for outputs in [(out, losses) if is_wanted else (None, None) for is_wanted in gradients]:
            softmax_matmul.run(Folded(hidden, weight, vocab, meta(count), -100, losses, None, *outputs))


def merged_targets(all_ids=None):
    for ids in all_ids or (meta(16, 512), None):
        targets.merge(meta(16, 512), meta(16, 512), ids, -100)


LAYERS = [norms, widest_norms, activations, rotations, adapter_dropouts]
GATHERS = [rows, stream_pairs, documents, packs, mixture, dense_columns, masked_columns]
ORDERS = ["order_rows", "interleave_rows"]
LOSSES = [head, head_fp16_with_options, head_fp32, plain_logits]


def kernels_of(*calls, target=90):
    with compiling_for(target) as launches:
        for call in calls:
            call()
    assert launches
    return list({launch.kernel.hash: launch.kernel for launch in launches}.values())


@pytest.mark.parametrize("target", [t if t == 90 else pytest.param(t, marks=pytest.mark.slow) for t in TARGETS])
def test_every_kernel_compiles(target):
    """Each kernel in its most demanding variant. The tests below compile the other variants, for sm_90."""
    tiles = {90: softmax_matmul.LARGE, 100: softmax_matmul.LARGE, 120: softmax_matmul.SMALL}.get(target)
    has_fp8 = isinstance(target, int) and target >= 89
    of_layers = [
        widest_norms,
        activations,
        rotations,
        convolutions,
        adapter_dropouts,
        expert_rows,
        *[fp8_rows] * has_fp8,
    ]
    layers = kernels_of(*of_layers, target=target)
    others = [packs, interleaving, masked_columns, head_fp16_with_options, lambda: merged_targets([meta(16, 512)])]
    others += [lambda: adamw_steps(kinds=[torch.float32])]
    others += [lambda: folded_head(tiles=tiles, gradients=[True])] if tiles else []
    kernels = [*layers, *kernels_of(*others, target=target)]
    assert all(kernel.asm["hsaco" if isinstance(target, str) else "cubin"] for kernel in kernels)
    modules = [importlib.import_module(f"fastfeed.kernels.{path.stem}") for path in (ROOT / "kernels").glob("*.py")]
    modules = [each for each in modules if (tiles or each is not softmax_matmul) and (has_fp8 or each is not fp8)]
    launched = {name for m in modules for name, value in vars(m).items() if getattr(value, "do_not_specialize", None)}
    assert {kernel.name for kernel in kernels} == launched
    assert [kernel.name for kernel in layers if spilled_bytes(kernel)] == []


@pytest.mark.parametrize("call", [*GATHERS, *LOSSES, norms, wide_rotations, merged_targets, adamw_steps, folded_head])
def test_nothing_spills_on_an_h100(call):
    assert {spilled_bytes(kernel) for kernel in kernels_of(call)} == {0}


@pytest.mark.parametrize("call", LOSSES)
def test_the_loss_loops_move_128_bits_at_a_time(call):
    for kernel in kernels_of(call):
        widths = access_widths(kernel, "ld", in_loops=True) + access_widths(kernel, "st", in_loops=True)
        assert set(widths) == {128}


@pytest.mark.parametrize("call", LAYERS)
def test_the_layers_move_their_rows_128_bits_at_a_time_and_no_row_count_compiles_again(call):
    for kernel in kernels_of(call):
        assert set(access_widths(kernel, "ld", True) + access_widths(kernel, "st", True)) == {128}, kernel.name
    counts = (2, 16, 8191, 50_000)
    assert len(kernels_of(*(lambda count=count: call(count) for count in counts))) == len(kernels_of(call))


def test_the_convolution_moves_all_but_each_rows_place_128_bits_at_a_time():
    kernels = kernels_of(*(lambda count=count: convolutions(count) for count in (2, 16, 8191)))
    kernels = [kernel for kernel in kernels if kernel.name == "convolve_rows"]
    assert [set(access_widths(kernel, "st", True)) for kernel in kernels] == [{128}] * 3
    assert [access_widths(kernel, "ld", True).count(128) for kernel in kernels] == [4, 5, 4]  # each tap, and `d_out`


def test_the_experts_rows_are_written_128_bits_at_a_time_and_no_row_count_compiles_again():
    kernels = kernels_of(*(lambda count=count: expert_rows(count) for count in (1, 16, 4096, 50_001)))
    assert [set(access_widths(kernel, "st")) for kernel in kernels] == [{128}, {128}, {128}, {32, 128}]  # and a sum


@pytest.mark.parametrize("call", GATHERS)
def test_the_gathers_store_128_bits_at_a_time(call):
    kernels = [kernel for kernel in kernels_of(call) if kernel.name not in ORDERS]  # they write one number a row
    assert {width for kernel in kernels for width in access_widths(kernel, "st")} == {128}
    assert call not in (rows, stream_pairs, dense_columns) or 128 in access_widths(kernels[0], "ld")


@pytest.mark.parametrize("call", GATHERS)
def test_no_step_epoch_seed_or_short_batch_compiles_again(call):
    blocks = [BLOCK._replace(**{name: value}) for name in ("key", "first", "end") for value in EDGES]
    blocks += [BLOCK._replace(**{name: value}) for name in ("samples", "stride") for value in EDGES[1:]]
    blocks += [BLOCK._replace(key=-1), BLOCK._replace(steps=1, rows=1), BLOCK._replace(steps=3, rows=5)]
    variants = [*zip(blocks, itertools.repeat(0)), *zip(itertools.repeat(BLOCK), EDGES)]
    assert len(kernels_of(*(lambda variant=variant: call(*variant) for variant in variants))) == len(kernels_of(call))


@pytest.mark.parametrize("call", [head, plain_logits])
def test_no_row_count_or_ignore_index_compiles_again(call):
    variants = [(count, -100) for count in (1, 16, 8191, 50_000)] + [(64, index) for index in EDGES]
    assert len(kernels_of(*(lambda variant=variant: call(*variant) for variant in variants))) == len(kernels_of(call))


def test_feeds_of_any_row_length_share_a_few_compiles():
    def feeds(length):
        corpus = Corpus(meta(2**32, dtype=torch.int16))
        tables = meta(10**7), meta(10**7, dtype=torch.int32), meta(10**6 + 1), meta(10**7, dtype=torch.int32)
        tokens(BLOCK, corpus, Samples(10**6, length, length + length % 2), UNPACKED, 0)
        tokens(BLOCK, corpus, Samples(10**6, length, 0, *tables, length % 9), PACKED, 0)
        field = Field(meta(2**32), None, 16 * length, 16 * length, 16 * (length % 3))
        columns.take(meta(4, 16 * field.length), field, meta(4, 16), None)

    names = [kernel.name for kernel in kernels_of(*(lambda length=length: feeds(length) for length in range(1, 257)))]
    assert (names.count("gather_tokens"), names.count("take_rows")) == (4, 1)  # rows of whole 128-bit loads, and others


def test_no_number_of_tensors_rows_or_classes_compiles_the_optimizer_or_the_folded_loss_again():
    calls = [lambda n=n: (adamw_steps(n), folded_head(n, 3 * n)) for n in (1, 16, 333)]
    assert len(kernels_of(*calls)) == len(kernels_of(adamw_steps, folded_head))
