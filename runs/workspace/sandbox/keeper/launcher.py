"""A small process of its own, which starts every program so that the large, threaded daemon never forks."""

import gc
import importlib
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from .keeper import Keeper
from .temporary import SHARED_MEMORY, remove_abandoned


def serve(temporary_folder: str) -> None:
    """Fork a keeper for each request on stdin: its control socket, and the program's three streams."""
    requests = socket.socket(fileno=0)
    os.setsid()
    os.chdir("/")
    os.closerange(3, 1024)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):  # The daemon may ignore them.
        signal.signal(number, signal.SIG_DFL)
    for name in os.listdir(os.path.dirname(__file__)):  # Each handler is loaded once, here.
        if name.endswith(".py") and name[0].isalpha():
            importlib.import_module(f".{name.removesuffix('.py')}", __package__)
    gc.freeze()  # A collection in a keeper would copy the pages that it shares with this process.
    if os.fork() == 0:  # Clean up after a launcher that was killed along with its daemon.
        os.dup2(1, 0)
        with suppress(OSError):
            remove_abandoned([temporary_folder, SHARED_MEMORY])
        os._exit(0)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        with suppress(OSError):  # The daemon gave up, or there are too many processes: it sees its socket close.
            os.write(descriptors[0], b".")
            if os.fork() == 0:
                try:
                    os.dup2(1, 0)  # Closes the requests.
                    Keeper(socket.socket(fileno=descriptors[0]), descriptors[1:]).run()
                except EOFError:  # The daemon gave up.
                    pass
                except Exception:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    # The daemon has ended. With SIGCHLD ignored, this waits for every keeper.
    with suppress(ChildProcessError):
        os.wait()
    time.sleep(0.1)  # The kernel closes a killed daemon's files one by one, and its locks may come last.
    remove_abandoned([temporary_folder, SHARED_MEMORY])
