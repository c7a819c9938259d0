"""What the launcher tells its workers, in a file that a variable names. They answer with their status files."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from safeserve.core.files import read_json, write_json

VARIABLE = "_SAFESERVE_LAUNCH"  # Without the underscore it would be read as a setting.


@dataclass(frozen=True)
class Launch:
    port: int
    began: float  # A status file from before this time is another server's.
    archive_version: str | None
    files_version: str | None = None  # the digest of the files that the first worker proved, and every later one must
    stop_at: float | None = None  # by the monotonic clock, which all of a machine's processes share

    def write(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self))

    @staticmethod
    def read() -> "Launch | None":
        """None on a host that someone else has started."""
        values = read_json(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else {}
        return Launch(**values) if values else None
