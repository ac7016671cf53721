"""Rules as `custom_vjp`. Start at `lowering.py`."""
