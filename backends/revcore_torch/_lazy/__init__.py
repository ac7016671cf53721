"""Wide activations that are never made whole: a model's logits, and an MLP's inside.

A product that widens its input gives a tensor that has a recipe for its rows in place of
data. The model's own code extends the recipe, and whatever reduces it is evaluated a tile
of rows at a time. Five rules make such a tensor behave as a real one does:

1. Torch itself runs each call, and we only leave out its kernels. So the tensor's graph,
   views, strides and version counter are those of a real one. (`recording.py`)
2. A recipe holds snapshots, which nothing done later can change. (`_replay/snapshot.py`)
3. Each row is always computed in the same tile, so two reads agree. (`grid.py`)
4. A gradient goes round a lazy tensor, in tiles, only if nothing can observe it there.
   Otherwise it takes the graph of rule 1. (`reads.py`)
5. Any use that we do not know gives the tensor its data, in place. (`tensor.py`)

Start at `calls.py`, which decides what becomes of each call.
"""
