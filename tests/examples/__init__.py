"""The manual's examples, run small."""

from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
