"""The part of the `Engine` that serves the residual block."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from revcore._base.callables import name_of
from revcore._base.errors import Label
from revcore._base.types import Function, Tree
from revcore._engine import Solver
from revcore._numerics.checks import DeferredCheck

from . import _private
from ._context.forward import ForwardContext
from ._context.settings import Settings
from ._context.tracker import ModuleTracker
from ._replay.guard import report_checks


def while_loop(go_on: Function, step: Function, carry: Tree) -> Tree:
    while _private.holds_data(condition := go_on(carry)) and condition:
        carry = step(carry)
    return carry


def report(check: DeferredCheck, x: Tensor) -> Tensor:
    report_checks([check], may_wait=True)
    return x


def freeze(f: Function, x: Tensor) -> tuple[Tensor, Function]:
    if _private.in_func_transform():
        raise NotImplementedError(
            "residual: neither its inverse nor `log_det=True` runs under torch.func "
            "transforms. Use `torch.autograd.grad`, and batch along the first axis."
        )
    context = ForwardContext()
    settings = Settings([x])
    tracker = ModuleTracker()
    label = Label((), f"residual({name_of(f)})")

    def run(x: Tensor, grad_enabled: bool) -> Any:
        with torch.set_grad_enabled(grad_enabled):
            return f(x)

    def frozen(x: Tensor) -> Any:
        return context.replay(label, (), run, x, torch.is_grad_enabled())

    with torch.no_grad(), contextlib.ExitStack() as stack:
        settings.autocast.restore(stack, cache=False)  # Casts with no graph stay out.
        return context.capture(settings, tracker, f, [x], f, x), frozen


def root(f: Function, y: Tensor, solve: Solver) -> Tensor:
    with torch.no_grad():
        x: Tensor = solve(f, y)
    if torch.is_grad_enabled():
        x = _Implicit.apply(y - f(x), x, f, solve)
    return x


class _Implicit(torch.autograd.Function):
    """The root `x` of `x + f(x) = y`, as a function of one more iteration, `y - f(x)`.

    That iteration's graph leads to `y` and to whatever `f` uses, with `x` held fixed.
    What it lacks is the factor `(I + df/dx)^-1`, which another iteration applies.
    """

    @staticmethod
    def forward(
        ctx: Any, iterate: Tensor, x: Tensor, f: Function, solve: Solver
    ) -> Any:
        ctx.f = f
        ctx.solve = solve
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "residual: on Torch its inverse has first derivatives only, but this "
                "backward has `create_graph=True`. Take higher ones through `forward`."
            )
        x = ctx.saved_tensors[0].detach().requires_grad_()
        # A graph of our own: the forward's would be replayed at every iteration.
        with torch.enable_grad():
            value = ctx.f(x)
        solved = ctx.solve(lambda u: _pull(value, x, u, again=False), cotangents[0])
        return solved, None, None, None


def _pull(value: Tensor, x: Tensor, cotangent: Tensor, *, again: bool) -> Tensor:
    """A vector-Jacobian product, which can be differentiated `again` if asked."""
    if not value.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(
        value,
        x,
        cotangent.to(value.dtype),
        retain_graph=True,
        create_graph=again,
        materialize_grads=True,
    )[0]


def jacobian(f: Function, x: Tensor) -> Tensor:
    again = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # A node of its own, or `f` would be differentiated in what it closes over too.
        x = x.clone().requires_grad_()
        value = f(x)
        directions = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        rows = [_pull(value, x, d.expand_as(x), again=again) for d in directions]
    return torch.stack(rows, dim=1)
