from pathlib import Path

ROOT = Path(__file__).parents[2]
FAULTS = ROOT / "tests/support/faults"
