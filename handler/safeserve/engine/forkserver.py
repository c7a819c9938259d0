"""The fork server: a process with the imports done and the device untouched, from which every engine is forked.

Imports take most of an engine's start. Done once, here, they are shared by every engine, and a replacement needs only
to load the weights. This process runs no tensor operation, so it holds no thread pool or CUDA context that a
fork would break. The engines of the mode native have a fork server of their own, which never imports torch.
"""

import contextlib
import gc
import os
import selectors
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from safeserve.checkpoint.folder import inspect
from safeserve.core import imports, modes
from safeserve.diagnostics import catalogue, driver, remedies
from safeserve.ipc import lifeline
from safeserve.ipc.channel import Channel
from safeserve.ipc.messages import FORK_ORDER, Exited, Forked, Start


def serve_forks() -> None:
    """Arguments: the control socket's and the lifeline's descriptors, torch or native, and any folder to import for."""
    control = Channel(socket.socket(fileno=int(sys.argv[1])))
    lifeline.hold(int(sys.argv[2]))
    _name_process("safeserve-fork")
    if len(sys.argv) > 4:
        _preload(sys.argv[3] == "torch", Path(sys.argv[4]))
        if driver.cuda_initialised():
            print("safeserve: warning: an import initialised CUDA, so each engine imports anew", file=sys.stderr)
            os.execv(sys.executable, sys.orig_argv[:-1])
    engines: dict[int, int] = {}
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    waiting = selectors.PollSelector()  # select() takes no descriptor above 1,023, and a busy server passes us such.
    for each in (control.socket, wake):
        waiting.register(each, selectors.EVENT_READ)
    while True:
        readable = [key.fileobj for key, _ in waiting.select()]
        if wake in readable:
            wake.recv(4096)
        for pid in list(engines):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                control.send(Exited(engines.pop(pid), os.waitstatus_to_exitcode(ended[1])))
        if control.socket in readable:
            try:
                order, descriptors, *_ = socket.recv_fds(control.socket, FORK_ORDER.size, 2)
            except ConnectionResetError:  # The supervisor has hung up before reading of an engine's exit.
                break
            if not order:
                break
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (control.socket, wake, waker):
                    inherited.close()
                _become_engine(*descriptors)
            engines[pid] = FORK_ORDER.unpack(order)[0]
            for descriptor in descriptors:
                os.close(descriptor)
    signal.set_wakeup_fd(-1)  # Its socket is about to close, and an engine may end after that.


def _preload(with_torch: bool, folder: Path) -> None:
    with imports.quickly(), contextlib.suppress(Exception):  # The engine meets the same error, and reports it.
        from safeserve.engine import main

        main.import_startup(with_torch)
        if with_torch:
            from safeserve.engine.stock import pretrained

            pretrained.import_classes(inspect(folder))
    gc.freeze()  # Collections in an engine would write to these objects, and so copy the pages that it shares.


def _become_engine(connection: int, lifeline_end: int) -> NoReturn:
    try:
        lifeline.hold(lifeline_end)
        os.set_inheritable(connection, False)  # A compiler that held it open would hide this process's death.
        channel = Channel(socket.socket(fileno=connection))
        channel.send(Forked(os.getpid()))
        messages: list[Start] = []
        while not messages:
            messages = channel.receive(wait=True)
        plan = messages[0].plan
        role = "eager" if plan.mode == modes.EAGER else "fast"
        _name_process("safeserve-build" if plan.build else f"safeserve-{role}")
        try:
            from safeserve.engine import main
        except Exception as error:
            channel.send(catalogue.diagnose(catalogue.describe(error), remedies.TESTED_VERSIONS))
        else:
            main.run(channel, messages[0])
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _name_process(name: str) -> None:
    """Forks share a command line, so this is what tells them apart in top and ps."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
