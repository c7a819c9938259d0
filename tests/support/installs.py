"""safeserve as a user installs it: outside the checkout, with no extras, and with no compiler or Java to be found."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import filelock

import harness
from paths import ROOT


@dataclass(frozen=True)
class Install:
    home: Path

    @property
    def env(self):
        return {"PATH": f"{self.home}/venv/bin:{self.home}/tools", "PYTHONPATH": "", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(self, *command, cwd=None, **env):
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | self.env | env,
            cwd=cwd or self.home,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def must_run(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve(self, home, *arguments, **env):
        port = harness.free_port()
        command = [self.home / "venv/bin/safeserve", "serve", *arguments, "--port", port]
        return harness.Server(command, port, home, self.env | {"SAFESERVE_CACHE_DIR": str(home / "cache")} | env)


def installed(shared_folder, way):
    """From a `wheel` that was built from the source distribution, or from a `git` URL. All workers share it."""
    install = Install(shared_folder / f"installed-{way}")
    with filelock.FileLock(install.home.with_suffix(".lock")):
        if not (install.home / "done").exists():
            _install(install, way)
            (install.home / "done").touch()
    return install


def _install(install, way):
    shutil.rmtree(install.home, ignore_errors=True)
    (install.home / "tools").mkdir(parents=True)
    (install.home / "tools/git").symlink_to(shutil.which("git"))
    source = _committed_copy(install.home / "source")
    install.must_run(sys.executable, "-m", "venv", "venv")
    if way == "wheel":
        install.must_run(sys.executable, "-m", "build", "--outdir", "dist", source)
        [wanted] = install.home.glob("dist/*.whl")
    else:
        wanted = f"git+{source.as_uri()}"
    (install.home / "tested.txt").write_text((ROOT / "requirements.txt").read_text().replace("[serve]", ""))
    install.must_run("pip", "install", "--quiet", "--constraint", "tested.txt", wanted)
    shutil.rmtree(source)


def _committed_copy(folder):
    """Of the files as they are now, without the kernels that have been built here."""
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard", ":!tests"]
    for name in subprocess.check_output(listed, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m copy"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder
