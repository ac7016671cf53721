"""Wide activations that are never made whole: a model's logits, and an MLP's inside.

A product that widens its input gives a `Lazy` tensor, which holds a recipe for its rows in
place of data. The model's own code then extends the recipe, and what reduces it is
evaluated a tile at a time. Start at `tensor.py`, and then read `operations.py`.
"""
