import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import revcore as rc
from revcore.torch import Sequential
from tests.conformance.models import plain_couplings
from tests.torch.models import WIDTH, data, grads, mlp, score, stack

close = partial(torch.testing.assert_close, rtol=1e-11, atol=1e-11)


def gated(f, gain, x, order=None):
    return gain * f(x)[..., order]


def shift(bias, sign, state):
    return state[0] + sign * bias, state[1]


def stacked_pass(w):
    return rc.Coupling(partial(torch.matmul, other=w), update=1)


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def method(self, x):
        return self.inner(x)


def model():
    bias, gain = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(()))
    return Sequential(
        rc.Coupling(nn.Linear(WIDTH, WIDTH), update=0),
        [
            rc.Coupling(
                partial(
                    gated, nn.Linear(WIDTH, WIDTH), gain, order=torch.randperm(WIDTH)
                ),
                update=1,
            ),
            rc.Bijection(partial(shift, bias, 1), partial(shift, bias, -1)),
        ],
        rc.Repeat(stacked_pass, nn.Parameter(torch.randn(2, WIDTH, WIDTH))),
        rc.Coupling(Owner().method, update=0),
    ).double()


def test_state_dict_keys_are_a_stored_format():
    assert sorted(model().state_dict()) == [
        "0.branch.bias",
        "0.branch.weight",
        "1.branch.0.bias",
        "1.branch.0.weight",
        "1.branch.1",
        "1.branch.2",
        "2.fn.0",
        "2.inverse.0",
        "3.xs",
        "4.branch.0.inner.bias",
        "4.branch.0.inner.weight",
    ]


def test_it_trains_what_it_owns():
    seq, (a, b) = model(), data()
    w = dict(seq.named_parameters()) | dict(seq.named_buffers())

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    got = torch.autograd.grad(score(seq(a, b)), list(seq.parameters()))
    a = a + linear("0.branch", b)
    b = b + w["1.branch.1"] * linear("1.branch.0", a)[..., w["1.branch.2"]]
    a = a + w["2.fn.0"]
    b = b + a @ w["3.xs"].sum(0)
    a = a + linear("4.branch.0.inner", b)
    close(got, torch.autograd.grad(score((a, b)), list(seq.parameters())))


def loaded(seq):
    other = model()
    other.load_state_dict(seq.state_dict())
    return other


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), loaded]
)
def test_a_duplicate_computes_the_same_and_shares_nothing(duplicate):
    seq, state = model(), data()
    other, want = duplicate(seq), seq(state)
    for p in seq.parameters():
        nn.init.zeros_(p)
    close(other(state), want)
    score(other(state)).backward()
    assert all(g is None for g in grads(seq))
    assert all(g is not None for g in grads(other))


def test_to_moves_everything():
    out = model().to("meta", torch.float16)(
        [x.to("meta", torch.float16) for x in data()]
    )
    assert [(x.is_meta, x.dtype) for x in out] == [(True, torch.float16)] * 2


def test_functional_call_reaches_bare_parameters():
    seq, other, state = model(), model(), data()
    out = torch.func.functional_call(
        seq, dict(other.named_parameters()) | dict(other.named_buffers()), state
    )
    got = torch.autograd.grad(score(out), list(other.parameters()))
    close(got, torch.autograd.grad(score(other(state)), list(other.parameters())))


def test_repr_shows_the_steps():
    text = repr(model())
    assert "memory=Reverse(" in text
    assert "(0): Coupling(\n    (branch): Linear(" in text


def test_inverse_and_run():
    seq, state = model(), data()
    close(seq.inverse(seq(state)), state, rtol=1e-9, atol=1e-9)
    close(seq.run(state).state, seq(state))


@pytest.mark.parametrize("axis", [1, -1])
def test_one_tensor_is_split_and_joined(axis):
    fs, state = stack(), data()
    seq = Sequential(rc.alternate(fs), split_axis=axis)
    close(seq(torch.cat(state, 1)), torch.cat(plain_couplings(fs, state), 1))
    with pytest.raises(ValueError, match=r"split_axis.*shape \(5, 7\).*even"):
        seq(state[0][:, :7])


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = mlp()

    def forward(self, x, mask=None):
        return self.f(x) * mask


def test_keywords_reach_the_branches_that_take_them():
    f, g, state = Masked(), mlp(), data()
    mask, gain = torch.randn(5, 1, dtype=torch.float64, requires_grad=True), 0.5

    def anything(x, **keywords):
        return keywords["gain"] * x

    seq = Sequential(
        rc.alternate([f, g, anything]),
        rc.Repeat(lambda _: rc.alternate([g, f]), length=1),
    )
    want = plain_couplings([partial(f, mask=mask), g, lambda x: gain * x], state)
    want = plain_couplings([g, partial(f, mask=mask)], want)
    close(
        *(
            torch.autograd.grad(score(out), mask)
            for out in (seq(state, mask=mask, gain=gain), want)
        )
    )


@pytest.mark.parametrize("repeat", [False, True])
def test_a_keyword_that_none_takes_is_an_error(repeat):
    steps = rc.alternate([Masked(), torch.tanh])
    seq = Sequential(rc.Repeat(lambda _: steps, length=1) if repeat else steps)
    with pytest.raises(TypeError, match="'maks', 'x', which none of its steps takes"):
        seq(data(), mask=1, maks=1, x=1)


class Parent(Owner):
    def __init__(self):
        super().__init__()
        self.seq = Sequential(rc.alternate([self.method, self.method]))


def test_it_may_use_its_parents_methods():
    parent, state = copy.deepcopy(Parent().double().eval()), data()
    assert list(parent.state_dict()) == ["inner.weight", "inner.bias"]
    close(parent.seq(state), plain_couplings([parent.inner] * 2, state))


def test_it_says_so_if_it_does_not_own_the_module_that_built_it():
    class Block(nn.Linear):
        def reversible(self):
            return Sequential(rc.alternate([self, self]))

    model, x = Block(4, 4).reversible(), torch.ones(4)
    with pytest.warns(RuntimeWarning, match="does not own that module"):
        model(x, x)


def test_a_bare_module_is_not_a_step():
    with pytest.raises(TypeError, match=r"Step 1 \(Linear\).*not a step"):
        Sequential(rc.Layer(mlp()), nn.Linear(2, 2))


def test_a_container_is_checked_through_its_steps():
    model, state = Sequential(rc.alternate([mlp(), mlp()])), data()
    with pytest.raises(TypeError, match=r"not a step. Call it.*`\.steps`"):
        rc.forward(model, state)
    assert rc.check(model, state) == rc.check(model.steps, state)
    assert rc.check(model, state).ok


def test_a_dict_goes_through_by_its_keys():
    (f, g), (e, h) = stack(2), data()
    model = Sequential([rc.Coupling(f, update="E"), rc.Coupling(g, update="H")])
    got, want = model({"H": h, "E": e}), plain_couplings([f, g], (e, h))
    close(got, {"E": want[0], "H": want[1]})
    close(model.inverse(got), {"E": e, "H": h})
    weights = list(model.parameters())
    close(
        *(torch.autograd.grad(score(y), weights) for y in ((got["E"], got["H"]), want))
    )


def test_it_is_a_sequence_of_its_steps():
    fs, state = stack(4), data()
    model = Sequential(rc.alternate(fs), memory=rc.Checkpoint())
    assert (len(model), model[-1].branch, model[:2].memory) == (4, fs[3], model.memory)
    assert [step.branch for step in model] == list(fs)
    close(model[2:](model[:2](state)), plain_couplings(fs, state))
