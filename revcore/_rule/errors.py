"""What the backends say when a rule is misused."""

from .call import Signature


def captured(rule: Signature) -> ValueError:
    return ValueError(
        f"{rule}: the forward used a tensor that requires a gradient but is not among "
        "its arguments, so it would get none. It came from a closure, a module or an "
        "object that is no pytree. Pass it as an argument, as in "
        "`list(module.parameters())`, or detach it."
    )


def undeclared_write(rule: Signature, index: int) -> ValueError:
    return ValueError(
        f"{rule}: the forward wrote to {rule.array(index)} in place. List that "
        "argument in `overwrites`, or work on a copy."
    )


def cotangent_written(rule: Signature) -> ValueError:
    return ValueError(
        f"{rule}: the backward wrote to its cotangent, which others may share. Only a "
        "rule with `overwrites` may do so. Use `g = g * s` in place of `g *= s`."
    )


def leaf_overwritten(rule: Signature, index: int) -> RuntimeError:
    return RuntimeError(
        f"{rule} would overwrite {rule.array(index)}, which is a leaf that requires a "
        "gradient, or a view of one. It was left as it is. Pass a `.clone()`."
    )


def aliased(rule: Signature, index: int, other: int) -> ValueError:
    return ValueError(
        f"{rule} would overwrite {rule.array(index)}, which shares its buffer with "
        f"{rule.array(other)}. Pass a `.clone()` of one of them."
    )


def overlapping(rule: Signature, index: int) -> ValueError:
    return ValueError(
        f"{rule} would overwrite {rule.array(index)}, whose elements share memory, as "
        "after `expand` or `unfold`. Pass a `.clone()`."
    )


def used_after_overwrite(rule: Signature, index: int) -> RuntimeError:
    return RuntimeError(
        f"{rule} overwrote {rule.array(index)} and did not return it, yet its buffer "
        "was used afterwards. Use the rule's output, or pass it a `.clone()`."
    )


def residual_written(shape: tuple[int, ...]) -> RuntimeError:
    return RuntimeError(
        f"A rule's residual of shape {shape} has been modified by an inplace operation "
        "since the forward. Give that operation a `.clone()`."
    )


def argument_gone(rule: Signature, index: int) -> RuntimeError:
    return RuntimeError(
        f"{rule}: a second derivative depends on a residual that the forward computed, "
        f"so the forward must run again, but {rule.array(index)} has been freed or "
        "overwritten. Add that argument to the residuals, or keep only arguments and "
        "outputs."
    )


def unrepeatable(rule: Signature) -> RuntimeError:
    return RuntimeError(
        f"{rule}: the forward had to run again, and gave another result. Make it "
        "deterministic, by passing any random numbers as an argument."
    )


_KEEP = (
    "Keep only arguments and outputs as residuals, and compute the rest from them in "
    "the backward."
)


def unsound_residual(rule: Signature) -> RuntimeError:
    return RuntimeError(
        f"{rule}: a second derivative depends on a residual that the forward computed, "
        "but the derivative of the forward's code is not the rule's, as after a "
        f"bisection, a rounding, a detach or an iteration that is cut short. {_KEEP}"
    )


def unsound_output(rule: Signature) -> RuntimeError:
    return RuntimeError(
        f"{rule}: a second derivative needs the transpose of the backward, which JAX "
        "cannot take, and the derivative of the forward's code is not the rule's. Write "
        "the backward with `lax.scan` or `lax.custom_linear_solve`, in place of a bare "
        "`lax.while_loop`."
    )


def unverifiable(rule: Signature) -> RuntimeError:
    return RuntimeError(
        f"{rule}: a second derivative has to follow the forward's code, which could not "
        f"be run again, differentiated and compared with the backward. {_KEEP}"
    )


def forward_mode_twice(rule: Signature) -> NotImplementedError:
    return NotImplementedError(
        f"{rule}: Torch cannot take two forward modes of a rule that is called under "
        "`vmap`. Use `torch.func.hessian`, or put the `vmap` outside both."
    )


def hidden_residual(rule: Signature) -> TypeError:
    return TypeError(
        f"{rule}: a residual hides a tensor inside an object, where `create_graph` and "
        "`torch.func` cannot follow it. Keep tensors in tuples, lists or dicts."
    )


def host_differentiated() -> NotImplementedError:
    return NotImplementedError(
        "A HostRule has first derivatives in reverse mode only, as NumPy code cannot "
        "be differentiated. For more, write a `Rule` against the array API."
    )
