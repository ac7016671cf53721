"""What offloading relies on in Torch's private interface."""

import weakref

import torch

from revcore_torch import _private


def test_a_storage_is_abandoned_when_its_last_tensor_goes():
    x = torch.ones(4)
    storage, alias = x.untyped_storage(), x.data[1:]
    del x
    assert not _private.is_abandoned(storage)
    del alias
    assert _private.is_abandoned(storage)


def test_a_watcher_counts_writes_and_holds_no_memory():
    x = torch.ones(4)
    watcher, storage = (
        _private.version_watcher(x),
        weakref.ref(x.untyped_storage()),
    )
    assert _private.version(watcher) == _private.version(x) == 0
    x[1:].add_(1)
    del x
    assert _private.version(watcher) == 1
    assert storage() is None


def test_a_negated_view_shares_its_storage():
    x = torch.ones(2)
    view = _private.negated_view(x)
    assert view.data_ptr() == x.data_ptr()
    assert (view + 0).tolist() == [-1, -1]


def test_virtual_zeros_are_told_from_real_ones():
    assert _private.is_virtual_zero(torch._efficientzerotensor(2))
    assert not _private.is_virtual_zero(torch.zeros(2))


def test_a_leaf_is_found_from_its_node():
    x = torch.ones(2, requires_grad=True)
    node = x.sin().grad_fn
    assert _private.leaf_of(node) is None
    assert _private.leaf_of(node.next_functions[0][0]) is x
