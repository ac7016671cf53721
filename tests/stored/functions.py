"""A user's functions. The stored pickles name them, so they must not move."""

import numpy as np
from array_api_compat import array_namespace


def bend(x):
    return 0.5 * array_namespace(x).tanh(x)


def bend_with_aux(x):
    return bend(x), array_namespace(x).sum(x)


def scale_and_shift(x):
    return bend(x), x


def gated(gain, x):
    return gain[...] * bend(x)


def swap(state):
    return state[::-1]


def double(state):
    return 2 * state[0], state[1]


def halve(state):
    return state[0] / 2, state[1]


def log_two(state):
    return 0 * state[0] + float(np.log(2))


def mix(state):
    return state[0] * state[1], bend(state[0])


def blend(x, value):
    return (x + value) / 2


def unblend(y, value):
    return 2 * y - value


def same(x):
    return x


def square(x):
    return x * x, x


def square_backward(x, cotangent, needs):
    return (2 * x * cotangent,)


def always(steps, _):
    return steps
