"""A sweep takes a dead process's folder, and no other."""

import subprocess
import sys

from safeserve.core.scratch import scratch_folder, sweep

HOLD = """
import sys
from safeserve.core.scratch import scratch_folder
with scratch_folder("model", sys.argv[1]) as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_only_a_dead_owners_folder_goes(tmp_path):
    others = [tmp_path / "safeserve-model-of-0.1.0", tmp_path / "notes.tmp", tmp_path / "safeserve-link.tmp"]
    others[0].mkdir()
    (others[1] / "kept").mkdir(parents=True)
    others[2].symlink_to(others[1])
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        theirs = tmp_path / owner.stdout.readline().decode().strip()
        with scratch_folder("model", str(tmp_path)) as ours:
            sweep(str(tmp_path))
            assert (theirs.is_dir(), ours.is_dir()) == (True, True)
            owner.kill()
            owner.wait()
            sweep(str(tmp_path))
            assert (theirs.is_dir(), ours.is_dir()) == (False, True)
    assert (sorted(tmp_path.iterdir()), (others[1] / "kept").exists()) == (sorted(others), True)
