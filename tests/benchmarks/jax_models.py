"""Losses on JAX, each as its user would first write it and as an expert would.

A `recipe` is `"plain"`, `"remat"` for `jax.checkpoint` around each layer, or `"hand"`,
which also makes the head, the MLPs and attention's queries in tiles.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from jax import lax


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    groups: int
    words: int
    batch: int
    tokens: int
    dtype: str = "float32"
    is_tied: bool = True


SMOL = Shape(30, 576, 1536, 9, 3, 49152, 1, 2048)
GPT2 = Shape(12, 768, 3072, 12, 12, 50257, 4, 1024)
LLAMA = Shape(32, 4096, 14336, 32, 8, 128256, 1, 8192, "bfloat16", is_tied=False)


def tiled(recipe, count, f, *xs):
    """`f(first row, *xs)`, under the hand recipe in tiles along the second axis."""
    if recipe != "hand":
        return f(0, *xs)
    stacks = [x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1) for x in xs]
    starts = jnp.arange(count) * stacks[0].shape[2]
    ys = lax.map(
        jax.checkpoint(lambda own: f(*own), prevent_cse=False), (starts, *stacks)
    )
    return ys.swapaxes(0, 1).reshape(ys.shape[1], -1, *ys.shape[3:])


def through(recipe, is_scanned, layer, x, layers):
    if recipe != "plain":
        layer = jax.checkpoint(layer, prevent_cse=not is_scanned)
    if is_scanned:
        return lax.scan(lambda x, own: (layer(x, own), None), x, layers)[0]
    for own in layers:
        x = layer(x, own)
    return x


def causal(start, queries, keys):
    return start + jnp.arange(queries.shape[1])[:, None] >= jnp.arange(keys.shape[1])


def next_word_loss(recipe, head, x, ids):
    def losses(_, x, labels):
        logits = head(x).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    if recipe == "hand":
        return tiled(recipe, 16, losses, x, jnp.roll(ids, -1, 1))[:, :-1].mean()
    logits = head(x).astype("float32")[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def tokens(shape):
    return jax.random.randint(
        jax.random.key(1), (shape.batch, shape.tokens), 0, shape.words
    )


def stacked(is_scanned, make, count):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.vmap(make)(keys) if is_scanned else list(map(make, keys))


def llama(shape, is_scanned, recipe):
    """The loss, and what makes its arguments."""
    d, size = shape.width, shape.width // shape.heads

    def normal(key, *sizes):
        return (jax.random.normal(key, sizes) * 0.02).astype(shape.dtype)

    def block(key):
        kv, wide = (d, shape.groups * size), (d, shape.hidden)
        sizes = {"q": (d, d), "k": kv, "v": kv, "o": (d, d)}
        sizes |= {"gate": wide, "up": wide, "down": wide[::-1], "gains": (2, d)}
        keys = jax.random.split(key, len(sizes))
        return {n: normal(k, *s) for k, (n, s) in zip(keys, sizes.items(), strict=True)}

    def arguments():
        tables = [
            normal(jax.random.key(i), shape.words, d) for i in range(2 - shape.is_tied)
        ]
        return (tables, stacked(is_scanned, block, shape.layers)), tokens(shape)

    def norm(x, gain=0):
        y = x.astype("float32")
        y *= lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-5)
        return y.astype(x.dtype) * (1 + gain)

    def heads(x):
        return x.reshape(*x.shape[:2], -1, size)

    def rotated(x):
        rates = 1e4 ** (-jnp.arange(0, size, 2) / size)
        angles = jnp.arange(x.shape[1])[:, None, None] * rates
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(
            x.dtype
        )

    def layer(x, w):
        def attend(start, q):
            return jax.nn.dot_product_attention(
                q, k, v, mask=causal(start, q, k)[None, None]
            )

        def mlp(_, h):
            return (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

        h = norm(x, w["gains"][0])
        q, k, v = (heads(h @ w[name]) for name in "qkv")
        q, k = rotated(q), rotated(k)
        x += (
            tiled(recipe, max(shape.tokens // 64, 1), attend, q).reshape(x.shape)
            @ w["o"]
        )
        return x + tiled(recipe, 4, mlp, norm(x, w["gains"][1]))

    def loss(weights, ids):
        tables, layers = weights
        x = through(recipe, is_scanned, layer, tables[0][ids], layers)
        return next_word_loss(recipe, lambda x: x @ tables[-1].T, norm(x), ids)

    return loss, arguments


def _attention(recipe, library, q, k, v, mask=None, *, dropout_rng, **options):
    """For either family's `attention_fn`."""

    def attend(start, q):
        key = jax.random.fold_in(dropout_rng, start)
        return library(
            q, k, v, mask=causal(start, q, k)[None, None], dropout_rng=key, **options
        )

    return tiled(recipe, max(q.shape[1] // 32, 1), attend, q)


class NNXBlock(nnx.Module):
    def __init__(self, shape, recipe, rngs):
        d, self.recipe = shape.width, recipe
        self.norms = nnx.List([nnx.LayerNorm(d, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(
            shape.heads,
            d,
            dropout_rate=0.1,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            keep_rngs=False,
            attention_fn=partial(_attention, recipe, nnx.dot_product_attention),
            rngs=rngs,
        )
        self.up = nnx.Linear(d, shape.hidden, rngs=rngs)
        self.down = nnx.Linear(shape.hidden, d, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)

    def __call__(self, x, rngs):
        x += self.dropout(self.attention(self.norms[0](x), rngs=rngs), rngs=rngs)
        mlp = lambda _, h: self.down(nnx.gelu(self.up(h)))  # noqa: E731
        return x + self.dropout(tiled(self.recipe, 4, mlp, self.norms[1](x)), rngs=rngs)


class LinenBlock(linen.Module):
    shape: Shape
    recipe: str

    @linen.compact
    def __call__(self, x):
        dropout = linen.Dropout(0.1, deterministic=False)
        attention = linen.MultiHeadAttention(
            self.shape.heads,
            dropout_rate=0.1,
            broadcast_dropout=False,
            deterministic=False,
            attention_fn=self._attend,
        )
        x += dropout(attention(linen.LayerNorm()(x)))
        h = linen.LayerNorm()(x)
        mlp = linen.Sequential(
            [
                linen.Dense(self.shape.hidden, parent=None),
                linen.gelu,
                linen.Dense(self.shape.width, parent=None),
            ],
            parent=None,
        )
        own = self.param("mlp", mlp.init, h[:, :1])
        return x + dropout(tiled(self.recipe, 4, lambda _, h: mlp.apply(own, h), h))

    @linen.nowrap
    def _attend(self, q, k, v, dropout_rng, dropout_rate, broadcast_dropout):
        options = {"dropout_rate": dropout_rate, "broadcast_dropout": broadcast_dropout}
        library = linen.dot_product_attention
        return _attention(
            self.recipe, library, q, k, v, dropout_rng=dropout_rng, **options
        )


def gpt2(family, shape, is_scanned, recipe):
    if family == "nnx":
        block = lambda key: NNXBlock(shape, recipe, nnx.Rngs(key))  # noqa: E731
        structure = nnx.graphdef(nnx.eval_shape(lambda: block(0)))
        make = lambda key: nnx.state(block(key))  # noqa: E731

        def layer(x, own):
            return nnx.merge(structure, own[0])(x, nnx.Rngs(dropout=own[1]))
    else:
        module = LinenBlock(shape, recipe)
        make = lambda key: module.init(key, jnp.ones((1, 64, shape.width)))  # noqa: E731

        def layer(x, own):
            return module.apply(own[0], x, rngs={"dropout": own[1]})

    def arguments():
        tables = [
            0.02 * jax.random.normal(jax.random.key(0), (rows, shape.width))
            for rows in (shape.words, shape.tokens)
        ]
        return (tables, stacked(is_scanned, make, shape.layers)), tokens(shape)

    def loss(weights, ids):
        (words, places), layers = weights
        keys = jax.random.split(jax.random.key(ids[0, 0]), shape.layers)
        layers = (layers, keys) if is_scanned else zip(layers, keys, strict=True)
        x = through(recipe, is_scanned, layer, words[ids] + places, layers)
        return next_word_loss(recipe, lambda x: x @ words.T, jax.nn.standardize(x), ids)

    return loss, arguments


def clip(pairs, width, recipe):
    def loss(features):
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in features)
        logits, labels = 14 * a @ b.T, jnp.arange(pairs)
        both = (
            optax.softmax_cross_entropy_with_integer_labels(x, labels)
            for x in (logits, logits.T)
        )
        return sum(both).mean()

    return loss, lambda: (
        list(jax.random.normal(jax.random.key(0), (2, pairs, width))),
    )


def bodies(count, steps, recipe):
    def energy(q):
        def of_rows(_, own):
            return -lax.rsqrt(jnp.sum((own[0, :, None] - q) ** 2, -1) + 0.1).sum(1)[
                None
            ]

        return tiled(recipe, max(count // 32, 1), of_rows, q[None]).sum()

    def step(carry, _):
        q, v = carry
        v = v - 1e-5 * jax.grad(energy)(q)
        return (q + 1e-2 * v, v), None

    def group(carry, _):
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, length=size)

    size = math.isqrt(steps)

    def loss(start):
        if recipe == "plain":
            return jnp.sum(lax.scan(step, start, length=steps)[0][0] ** 2)
        last, _ = lax.scan(
            jax.checkpoint(group, prevent_cse=False), start, length=steps // size
        )
        return jnp.sum(last[0] ** 2)

    return loss, lambda: (tuple(jax.random.normal(jax.random.key(0), (2, count, 3))),)


def recurrent(steps, recipe):
    cell = (
        linen.LSTMCell
        if recipe == "plain"
        else linen.remat(linen.LSTMCell, prevent_cse=False)
    )
    model = linen.RNN(cell(256), return_carry=True)

    def arguments():
        xs = jax.random.normal(jax.random.key(0), (64, steps, 8))
        return model.init(jax.random.key(1), xs[:, :2]), xs

    return lambda weights, xs: jnp.mean(model.apply(weights, xs)[0][1] ** 2), arguments
