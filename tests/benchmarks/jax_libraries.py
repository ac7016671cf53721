"""`revcore.jax.wrap` on other people's code: `nox -s libraries`."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from optax import losses

import revcore as rc
from tests.benchmarks.measure import table
from tests.harness import relative_error

KEYS = iter(jax.random.split(jax.random.key(0), 999))


def normal(*shape):
    return jax.random.normal(next(KEYS), shape) / shape[-2] ** 0.5


def next_word_loss(logits, ids):
    logits = logits[..., :-1, :].astype("float32")
    return losses.softmax_cross_entropy_with_integer_labels(logits, ids[..., 1:]).mean()


def equinox_transformer(width=128, tokens=512, words=4096):
    def block():
        return (
            eqx.nn.LayerNorm(width),
            eqx.nn.MultiheadAttention(4, width, dropout_p=0.1, key=next(KEYS)),
            eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=next(KEYS)),
        )

    def of_one(model, ids, key):
        embed, head, *blocks = model
        x, mask = jax.vmap(embed)(ids), jnp.tri(tokens, dtype=bool)
        for i, (norm, attention, mlp) in enumerate(blocks):
            h = jax.vmap(norm)(x)
            x += attention(h, h, h, mask, key=jax.random.fold_in(key, i))
            x += jax.vmap(mlp)(jax.vmap(norm)(x))
        return next_word_loss(jax.vmap(head)(x), ids)

    def loss(weights):
        ids = jnp.arange(2 * tokens).reshape(2, -1)
        keys = jax.random.split(jax.random.key(1))
        return jax.vmap(partial(of_one, eqx.combine(weights, rest)))(ids, keys).mean()

    ends = (
        eqx.nn.Embedding(words, width, key=next(KEYS)),
        eqx.nn.Linear(width, words, key=next(KEYS)),
    )
    weights, rest = eqx.partition([*ends, *(block() for _ in range(4))], eqx.is_array)
    return loss, weights


def optax_loss(score, rows=2048, words=4096):
    def loss(both):
        x, labels = 45 * both[0], jnp.arange(rows)
        return score(x, x @ both[1], labels, jax.nn.one_hot(labels, words)).mean()

    return loss, (normal(rows, 64), normal(64, words))


SCORES = {
    "smoothed labels": lambda x, z, y, hot: losses.softmax_cross_entropy(
        z, losses.smooth_labels(hot, 0.1)
    ),
    "KL divergence": lambda x, z, y, hot: losses.kl_divergence(
        jax.nn.log_softmax(z), lax.stop_gradient(jax.nn.softmax(z / 2))
    ),
    "focal": lambda x, z, y, hot: losses.sigmoid_focal_loss(z, hot),
    "`ntxent`": lambda x, z, y, hot: losses.ntxent(x, y // 2),
    "CTC": lambda x, z, y, hot: losses.ctc_loss(
        z.reshape(8, 256, -1),
        jnp.zeros((8, 256)),
        y[1:257].reshape(8, 32),
        jnp.zeros((8, 32)),
    ),
}


def dense_experts(x, gates, chosen, up, down):
    shares = jnp.sum(jax.nn.one_hot(chosen, len(up)) * gates[..., None], 1)
    hidden = jax.nn.gelu(jnp.einsum("nd,edh->neh", x, up))
    return jnp.einsum("neh,ehd,ne->nd", hidden, down, shares)


def ragged_experts(x, gates, chosen, up, down):
    order, counts = (
        jnp.argsort(chosen.ravel()),
        jnp.bincount(chosen.ravel(), length=len(up)),
    )
    y = lax.ragged_dot(
        jax.nn.gelu(lax.ragged_dot(x[order // 2], up, counts)), down, counts
    )
    return jnp.sum(
        y[jnp.argsort(order)].reshape(*gates.shape, -1) * gates[..., None], 1
    )


def mixture(experts):
    def loss(weights):
        x = 32 * weights[0]
        for router, *own in weights[1:]:
            x += experts(x, *lax.top_k(jax.nn.softmax(x @ router), 2), *own)
        return jnp.mean(x * x)

    layers = [(normal(64, 8), normal(8, 64, 256), normal(8, 256, 64)) for _ in range(4)]
    return loss, [normal(1024, 64), *layers]


def gemma():
    import kauldron.checkpoints as loaders

    # The package needs this old name to import, and the kauldron for this JAX lacks it.
    loaders.AbstractPartialLoader = loaders.InitTransform
    from gemma import gm

    config = gm.nn.Gemma3_1B.config
    config = dataclasses.replace(config, attention_types=config.attention_types[:6])
    model, ids = gm.nn.Transformer(config=config), jnp.ones((1, 4096), "int32")
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids)
    weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float32"), shapes)
    return lambda weights: next_word_loss(
        model.apply(weights, ids).logits, ids
    ), weights


MODELS = {
    "A transformer of Equinox's modules": equinox_transformer,
    **{f"Optax, {name}": partial(optax_loss, score) for name, score in SCORES.items()},
    "Eight experts, dense": partial(mixture, dense_experts),
    "Eight experts, by `ragged_dot`": partial(mixture, ragged_experts),
    "`gemma`'s 1B, 6 layers, 4,096 tokens": gemma,
}

if __name__ == "__main__":
    columns = {"Plain, MiB": {}, "`wrap`, MiB": {}, "Gradient error": {}}
    for name, make in MODELS.items():
        loss, weights = make()
        both = [
            jax.jit(jax.grad(f)).lower(weights).compile()
            for f in (loss, rc.jax.wrap(loss))
        ]
        cells = [f"{f.memory_analysis().temp_size_in_bytes / 2**20:,.0f}" for f in both]
        if make is not gemma:
            want, got = (
                jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(f(weights)))])
                for f in both
            )
            cells.append(f"{relative_error(got, want):.0e}")
        for column, cell in zip(columns.values(), cells, strict=False):
            column[name] = cell
    table("`wrap` on other people's code", columns)
