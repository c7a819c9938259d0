from pathlib import Path

ROOT = Path(__file__).parents[2]
FAULTS = ROOT / "tests/support/faults"
ANY_SPEED = {"PYTHONPATH": str(FAULTS), "ANY_SPEED": "1"}  # With these variables, a mode need not beat eager.
