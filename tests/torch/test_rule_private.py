"""Each private Torch call behind rules still does what we rely on."""

import torch
from torch.autograd.graph import saved_tensors_hooks

from revcore_torch import _private


def test_children_are_one_level_down():
    parts, rebuild = _private.open_node({"a": [1], "b": None})
    assert (parts, rebuild([2, 3])) == ([[1], None], {"a": 2, "b": 3})
    assert _private.open_node(torch.ones(1)) is None


def test_a_view_owns_its_base_and_an_alias_its_storage():
    x = torch.ones(2)
    storage = x.untyped_storage()
    tensor, shared = _private.owners(x), _private.storage_owners(storage)
    held = [x.detach()]
    assert _private.storage_owners(storage) == shared + 1
    held.append(x[:1])
    assert _private.owners(x) > tensor


def test_storage_questions_do_not_raise_for_sparse_tensors():
    x = torch.ones(2)
    assert _private.share_storage(x, x[1:])
    assert not _private.share_storage(x, x.to_sparse())
    assert _private.has_storage(x)
    assert not _private.has_storage(x.to_sparse())


def test_the_innermost_hooks_are_visible():
    assert _private.saved_tensor_hooks() is None
    with saved_tensors_hooks(abs, abs), saved_tensors_hooks(abs, print):
        assert _private.saved_tensor_hooks() == (abs, print)
