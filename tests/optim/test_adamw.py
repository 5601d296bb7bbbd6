"""fastfeed.AdamW, against torch's own on master weights in fp32 or float64."""

import copy
import io
import pickle

import pytest
import torch

from fastfeed import AdamW
from fastfeed.backends import SWITCH
from fastfeed.backends.updates import CHUNK
from fastfeed.optim import with_numba, with_torch
from tests.support.oracles import error, no_waits

BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = [(CHUNK + 3,), (5, 7), (), (0, 3)]


@pytest.fixture(params=["auto", "torch"], autouse=True)
def each_backend(request, monkeypatch):
    monkeypatch.setenv(SWITCH, request.param)


def parameters(device, dtypes=(BF16, FP32), shapes=SHAPES):
    random = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=random).to(dtype) for dtype in dtypes for shape in shapes]
    return [torch.nn.Parameter(each.to(device)) for each in values]


def masters_of(weights):
    return [
        torch.nn.Parameter(each.detach().cpu().to(torch.promote_types(each.dtype, FP32), copy=True)) for each in weights
    ]


def give_gradients(step, weights, masters=(), scale=1.0):
    random = torch.Generator().manual_seed(step)
    for at, weight in enumerate(weights):
        gradient = (torch.randn(weight.shape, generator=random) * scale).to(weight.grad_dtype)
        weight.grad = gradient.to(weight.device, copy=True)
        if masters:
            masters[at].grad = gradient.to(masters[at].dtype, copy=True)


def assert_follow(weights, masters, optimizer):
    """The master agrees to fp32's precision, and the weight is that master, rounded."""
    for weight, master in zip(weights, masters, strict=True):
        own = with_torch.joined(weight.detach(), optimizer.state[weight].get("rest")).cpu()
        torch.testing.assert_close(own, master.detach(), rtol=2e-6, atol=2e-7)
        assert torch.equal(weight.detach().cpu(), own.to(weight.dtype))


def everything(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [each.detach().cpu().clone() for weight in weights for each in (weight, *optimizer.state[weight].values())]


def are_equal(first, second):
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(first, second, strict=True))


def trained(optimizer, steps, first=0):
    for step in range(first, first + steps):
        give_gradients(step, optimizer.param_groups[0]["params"])
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("limit", [None, 1.0, 1e6])
def test_groups_a_schedule_and_missing_gradients_give_torchs_weights(device, limit):
    def groups(params):
        return [{"params": params[::2]}, {"params": params[1::2], "lr": 3e-3, "betas": (0.0, 0.9), "weight_decay": 0.3}]

    weights = parameters(device, (BF16, FP32, BF16))
    for weight in weights[-len(SHAPES) :]:
        weight.grad_dtype = FP32
    masters = masters_of(weights)
    ours, theirs = AdamW(groups(weights), eps=1e-3, max_grad_norm=limit), torch.optim.AdamW(groups(masters), eps=1e-3)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, 1e-2, 9) for each in (ours, theirs)]  # it moves beta1 too
    for step in range(6):
        give_gradients(step, weights, masters)
        weights[step].grad = masters[step].grad = None
        norm = torch.nn.utils.clip_grad_norm_(masters, limit or torch.inf)
        before = [each.grad.clone() for each in weights if each.grad is not None]
        for each in (ours, theirs, *schedules):
            each.step()
        assert ours.grad_norm.device == weights[0].device and error(ours.grad_norm, norm) < 1e-5
        assert are_equal(before, [each.grad for each in weights if each.grad is not None])
    assert_follow(weights, masters, ours)
    assert [float(ours.state[each]["step"]) for each in weights] == [theirs.state[each]["step"] for each in masters]


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_updates_that_torch_rounds_away_add_up(device, dtype):
    ours, lossy = (torch.nn.Parameter(torch.ones(8, dtype=dtype, device=device)) for _ in range(2))
    optimizers = [kind([each], 2e-4, weight_decay=0) for kind, each in ((AdamW, ours), (torch.optim.AdamW, lossy))]
    for _ in range(50):
        ours.grad, lossy.grad = torch.ones_like(ours), torch.ones_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    assert (lossy == 1).all() and (ours.cpu() == torch.tensor(0.99).to(dtype)).all()


def test_any_layout_and_dtype_gives_torchs_weights(device):
    flat = torch.randn(2 * CHUNK + 9).bfloat16().to(device)
    weights = [
        flat[1:],  # which starts between two 16-byte boundaries
        torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last),
        torch.randn(6, 8).bfloat16().to(device)[:, ::2],
        *(torch.randn(4, 3, dtype=dtype).to(device) for dtype in (torch.float64, torch.complex64, torch.float16)),
    ]
    weights = list(map(torch.nn.Parameter, weights))
    masters, outside = masters_of(weights), flat[0].item()
    ours, theirs = AdamW(weights, max_grad_norm=1), torch.optim.AdamW(masters)
    for step in range(3):
        give_gradients(step, weights, masters)
        if step == 1:
            weights[1].grad = weights[1].grad.contiguous(memory_format=torch.channels_last)
        torch.nn.utils.clip_grad_norm_(masters, 1)
        ours.step()
        theirs.step()
    assert_follow(weights, masters, ours)
    assert flat[0].item() == outside


def test_pieces_and_threads_change_nothing(monkeypatch):
    def run():
        return everything(trained(AdamW(parameters("cpu", shapes=[(3 * CHUNK + 1,), (90, 7)]), moments=BF16), 2))

    whole = run()
    monkeypatch.setattr(with_torch, "PIECE", 512)
    monkeypatch.setattr(with_numba, "CHUNKS_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert are_equal(run(), whole)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_with_clipping_a_gradient_that_is_not_finite_changes_nothing(device, bad):
    weights = parameters(device)
    optimizer = trained(AdamW(weights, max_grad_norm=1.0, moments=BF16), 2)
    before = everything(optimizer)
    weights[1].grad[0].fill_(bad)
    optimizer.step()
    assert not optimizer.grad_norm.isfinite() and are_equal(everything(optimizer), before)
    assert trained(optimizer, 1).grad_norm.isfinite() and optimizer.state[weights[0]]["step"] == 3


def test_without_clipping_a_nan_reaches_its_weight_as_in_torch(device):
    for weight in parameters(device, shapes=[(4,)]):
        weight.grad = torch.tensor([1, torch.nan, 1, 1]).to(weight)
        AdamW([weight]).step()
        assert weight.isnan().tolist() == [False, True, False, False]


def test_a_weight_that_is_set_to_zero_stays_finite(device):
    optimizer = trained(AdamW(weights := parameters(device, [BF16])), 2)
    assert (optimizer.state[weights[0]]["rest"] < 0).any()
    weights[0].data.zero_()
    trained(optimizer, 1)
    assert weights[0].abs().max() < 2e-3


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scaler_unscales_and_skips_with_no_synchronization(device, limit, unscales_first):
    weights = parameters(device, [FP32], SHAPES[:2])
    masters, scaler = masters_of(weights), torch.amp.GradScaler(device.type, init_scale=64)
    ours, theirs = trained(AdamW(weights, eps=1e-2, max_grad_norm=limit), 0), torch.optim.AdamW(masters, eps=1e-2)
    scaler.scale(torch.ones((), device=device))
    for step in range(4):
        give_gradients(step, weights, masters)
        for weight in weights:
            weight.grad *= scaler.get_scale() * (torch.inf if step == 1 else 1)
        with no_waits(device):
            if unscales_first:
                scaler.unscale_(ours)
            scaler.step(ours)
            scaler.update()
        if step != 1:
            assert error(ours.grad_norm, torch.nn.utils.clip_grad_norm_(masters, limit or torch.inf)) < 1e-5
            theirs.step()
    assert_follow(weights, masters, ours)
    assert scaler.get_scale() == 32


def test_a_learning_rate_on_the_device_is_read_there(device):
    weights = parameters(device)
    masters, rate = masters_of(weights), torch.tensor(0.5).to(device)
    ours, theirs = AdamW(weights, rate), torch.optim.AdamW(masters, 0.01)
    rate.fill_(0.01)
    give_gradients(0, weights, masters)
    with no_waits(device):
        ours.step()
    theirs.step()
    assert_follow(weights, masters, ours)


@pytest.mark.slow
def test_bf16_moments_do_not_drift_over_thousands_of_steps(hardware):
    """The gradient falls to a tenth. Rounded to nearest, the second moment would never follow it down."""
    weights = [torch.nn.Parameter(torch.zeros(2048, device=hardware)) for _ in range(2)]
    ours, theirs = AdamW(weights[:1], moments=BF16), torch.optim.AdamW(weights[1:])
    for step in range(4000):
        weights[0].grad = weights[1].grad = (1 + torch.randn(2048, device=hardware) / 4) * (1 if step < 1000 else 0.1)
        ours.step()
        theirs.step()
    state, exact = ours.state[weights[0]], theirs.state[weights[1]]
    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == BF16
    assert error(state["exp_avg_sq"].float().mean(), exact["exp_avg_sq"].mean()) < 0.01
    assert error(*weights) < 0.04 and error(*(each.mean() for each in weights)) < 0.005


@pytest.mark.parametrize("moments", [FP32, BF16])
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_it_resumes_exactly(device, moments, way):
    first = trained(AdamW(parameters(device), 1e-2, max_grad_norm=1, moments=moments), 3)
    if way == "state_dict":
        torch.save(first.state_dict(), file := io.BytesIO())
        weights = [torch.nn.Parameter(each.detach().clone()) for each in first.param_groups[0]["params"]]
        second = AdamW(weights, max_grad_norm=1, moments=moments)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
    else:
        second = copy.deepcopy(first) if way == "deepcopy" else pickle.loads(pickle.dumps(first))
    assert are_equal(everything(trained(second, 3, 3)), everything(trained(first, 3, 3)))


@pytest.mark.parametrize("fused", [False, True])
def test_it_goes_on_from_torchs_state_and_torch_from_its(device, fused):
    masters = masters_of(parameters("cpu"))
    theirs = trained(torch.optim.AdamW(masters, 3e-3, fused=fused), 2)
    weights = parameters(device)
    for weight, master in zip(weights, masters, strict=True):
        master.data = master.data.to(weight.dtype).float()
        weight.data.copy_(master)
    ours = AdamW(weights)
    ours.load_state_dict(theirs.state_dict())
    give_gradients(9, weights, masters)
    ours.step()
    theirs.step()
    assert_follow(weights, masters, ours)

    back = torch.optim.AdamW(copies := masters_of(masters))
    back.load_state_dict(
        ours.state_dict()
        | {"state": {k: {n: v.cpu() for n, v in s.items()} for k, s in ours.state_dict()["state"].items()}}
    )
    trained(back, 1)
    trained(theirs, 1)
    assert max(error(*pair) for pair in zip(copies[:3], masters, strict=False)) < 1e-6


def test_a_state_or_a_weight_that_was_replaced_is_followed(device):
    first, second = (trained(AdamW(parameters(device)), 2) for _ in range(2))
    for weight, state in second.state.items():
        weight.data = weight.data.clone()
        state.update({name: value.cpu().double() for name, value in state.items() if name != "rest"})
    assert are_equal(everything(trained(first, 1)), everything(trained(second, 1)))

    weight = second.param_groups[0]["params"][0]
    weight.data = weight.data.float()
    assert "rest" not in trained(second, 1).state[weight]
    second.state.clear()
    assert trained(second, 1).state[weight]["step"] == 1


@pytest.mark.parametrize("change", ["gradient's strides", "gradient's dtype", "no gradient", "state"])
def test_a_change_after_steps_that_were_all_alike_is_followed(device, change):
    weights = parameters(device, (BF16,), [(4, 4), (4, 4)])
    masters = masters_of(weights)
    optimizers = AdamW(weights, 0.1), torch.optim.AdamW(masters, 0.1)
    for step in range(4):
        give_gradients(step, weights, masters)
        weight, state = weights[0], optimizers[0].state.get(weights[0])
        if step == 2 and change == "gradient's strides":
            weight.grad = weight.grad.T.contiguous().T
        if step == 2 and change == "gradient's dtype":
            gradient, weight.grad, weight.grad_dtype = weight.grad, None, FP32
            weight.grad = gradient.float()
        if step >= 2 and change == "no gradient":
            weights[step - 2].grad = masters[step - 2].grad = None
        if step == 2 and change == "state":
            state["exp_avg"] = state["exp_avg"].double()
        for optimizer in optimizers:
            optimizer.step()
    assert_follow(weights, masters, optimizers[0])


def test_a_closure_is_run_and_autograd_notices_the_step(device):
    [weight] = parameters(device, [FP32], [(3,)])
    optimizer, stale = AdamW([weight]), weight.square().sum()
    assert optimizer.step() is None and optimizer.grad_norm is None
    assert optimizer.step(lambda: weight.sum().backward() or "the loss") == "the loss"
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.slow_when_simulated
def test_a_step_can_be_captured_in_a_cuda_graph(gpu):
    rate = torch.tensor(1e-2).to(gpu)
    eager, captured = (AdamW(parameters(gpu), rate, max_grad_norm=1) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(gpu):
        trained(eager, 1)
        trained(captured, 1)
        with torch.cuda.graph(graph):
            captured.step()
        for _ in range(3):
            rate.mul_(0.5)
            eager.step()
            graph.replay()
    assert are_equal(everything(captured), everything(eager))


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True, "amsgrad": False, "capturable": False}])
def test_a_call_that_was_written_for_torchs_adamw_gives_torchs_weights(options):
    ours, theirs = (parameters("cpu", [FP32]) for _ in range(2))
    for weight, same in zip(ours, theirs, strict=True):
        same.data.copy_(weight)
    trained(AdamW(ours, **options), 2)
    trained(torch.optim.AdamW(theirs, **options), 2)
    torch.testing.assert_close(ours, theirs)


def test_a_first_step_inside_a_capture_is_refused(monkeypatch):
    monkeypatch.setattr("fastfeed.optim.adamw.is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="one step before the capture"):
        trained(AdamW(parameters("cpu")), 1)


@pytest.mark.parametrize(
    ("options", "group", "message"),
    [
        ({"amsgrad": True}, {}, "no amsgrad=True; leave it out, or use torch.optim.AdamW"),
        ({"momentum": 0.9}, {}, "unexpected keyword argument 'momentum'"),
        ({}, {"maximize": True}, "no maximize=True"),
        ({}, {"max_grad_norm": 1}, "pass it to AdamW itself"),
        ({"max_grad_norm": 0}, {}, "positive number"),
        ({"moments": torch.float16}, {}, "torch.float32 or torch.bfloat16"),
        ({"lr": -1}, {}, "lr=-1"),
        ({}, {"betas": (0.9, 1)}, "below 1"),
    ],
)
def test_an_unknown_option_is_named(options, group, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AdamW([{"params": parameters("cpu"), **group}], **options)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda params: torch.optim.AdamW(params, amsgrad=True), "amsgrad"),
        (lambda params: torch.optim.Adam(params, weight_decay=0.1), "L2 penalty"),
        (lambda params: torch.optim.SGD(params, momentum=0.9), "another optimizer's"),
        (lambda params: torch.optim.RMSprop(params), "another optimizer's"),
        (lambda params: torch.optim.Adamax(params), "another optimizer's"),
        (lambda params: AdamW(params[::-1]), "in this order"),
        (lambda params: AdamW(params[1:]), "doesn't match the size"),
    ],
)
def test_another_optimizers_state_is_refused(other, message):
    weights = parameters("cpu", [FP32], SHAPES[:2])
    with pytest.raises(ValueError, match=message):
        AdamW(weights).load_state_dict(trained(other(weights), 1).state_dict())


def test_a_sparse_gradient_is_refused_before_anything_changes():
    dense, embedding = torch.nn.Parameter(torch.ones(2)), torch.nn.Embedding(3, 2, sparse=True)
    (embedding(torch.tensor([1])) * dense).sum().backward()
    with pytest.raises(RuntimeError, match="no sparse gradients"):
        AdamW([dense, embedding.weight]).step()
    assert (dense == 1).all()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_given_twice_is_refused():
    with pytest.raises(ValueError, match="pass each one once"):
        AdamW(parameters("cpu")[:1] * 2)


def test_a_gradient_from_before_its_weight_grew_is_not_read_past_its_end(device):
    [weight] = parameters(device, [FP32], [(3,)])
    weight.grad = torch.ones_like(weight)
    weight.data = torch.ones(5, device=device)
    with pytest.raises(RuntimeError, match="size"):
        AdamW([weight]).step()
