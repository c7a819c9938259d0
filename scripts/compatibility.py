"""Writes the tables of docs/compatibility.md from the rules. With --check, fails if they are out of date."""

import sys
from pathlib import Path

from safeserve.diagnostics import tables, what_if
from safeserve.tools.diagnosis import doctor

PAGE = Path(__file__).parent.parent / "docs" / "compatibility.md"
MARK = "<!-- The rest is written by scripts/compatibility.py. -->\n"
WORDS = {"reduce-overhead": "all", "cuda-graphs": "no Triton", None: "none"}


def verdict(torch: str, driver: int, sm: int) -> str:
    checkup = doctor.predict(what_if.describe_stack(sm, str(driver), torch), "cuda")
    best = next((each.mode for each in checkup.verdicts if each.works), None)
    return "all?" if WORDS[best] == "all" and checkup.warnings else WORDS[best]


def table(title: str, head: list[object], rows: list[list[object]]) -> str:
    lines = ["| " + " | ".join(str(cell or "") for cell in row) + " |" for row in [head, *rows]]
    return "\n".join([f"\n### {title}\n", lines[0], "|---" * len(head) + "|", *lines[1:], ""])


def generated() -> str:
    releases, drivers, sms = list(tables.TORCH.values()), [470, 535, 550, 580], [60, 70, 75, 86, 89, 90, 100, 120]
    builds = sorted(
        ["2.1.0+cu118", "2.6.0+cu118", "2.13.0+cu126", *(each.version for each in releases)], key=what_if.release
    )
    return "".join(
        [
            table(
                "By driver, on sm_86",
                ["torch", *drivers],
                [[each, *(verdict(each, d, 86) for d in drivers)] for each in builds],
            ),
            table(
                "By sm, on driver 580",
                ["torch", *sms],
                [[each, *(verdict(each, 580, sm) for sm in sms)] for each in builds],
            ),
            table(
                "What each torch brings",
                ["torch", "triton", "ptxas", "ptxas from sm_100", "Default CUDA"],
                list(map(list, releases)),
            ),
            table(
                "SageMaker's instances",
                ["Family", "GPU", "sm", "Default driver"],
                [[name, *row] for name, row in tables.INSTANCES.items()],
            ),
            table("SageMaker's host images", ["InferenceAmiVersion", "Driver"], list(map(list, tables.AMIS.items()))),
        ]
    )


if __name__ == "__main__":
    page = PAGE.read_text().partition(MARK)[0] + MARK + generated()
    if "--check" not in sys.argv:
        PAGE.write_text(page)
    elif page != PAGE.read_text():
        sys.exit("docs/compatibility.md is out of date. Run: python scripts/compatibility.py")
