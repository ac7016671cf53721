"""Moving saved tensors off their device, and back. Start at `store.py`."""
