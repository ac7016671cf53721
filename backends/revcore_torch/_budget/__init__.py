"""Counting bytes for a `Budget`, whose decisions are in `revcore._strategies.keeping`."""
