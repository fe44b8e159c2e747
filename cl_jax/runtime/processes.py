"""Jobs as processes on this machine, which never outlive the one that started them.

A worker runs this module. It reads its call from standard input, and takes the end of that pipe as its parent's death.
submitit's local executor would hide the GPUs from it, and is made to outlive its parent.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class LocalJob(NamedTuple):
    process: subprocess.Popen[bytes]
    log: Path

    def done(self) -> bool:
        return self.process.poll() is not None

    def failed(self) -> bool:
        return self.process.returncode != 0


@contextmanager
def local_jobs(calls: Sequence[Callable[[], None]], folder: Path) -> Iterator[list[LocalJob]]:
    """Start a process for each call. On leaving, ask those that still run to save and stop, and wait for them."""
    folder.mkdir(parents=True, exist_ok=True)
    # JAX would reserve most of a GPU's memory for whichever worker came first.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command, jobs = [sys.executable, "-P", "-u", "-m", __name__], []
    with ExitStack() as pipes:
        try:
            for number, call in enumerate(calls):
                with (log := folder / f"{number}.log").open("wb") as file:
                    process: Any = subprocess.Popen(
                        command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=environment
                    )
                jobs.append(LocalJob(pipes.enter_context(process), log))
                pickle.dump(pickle.dumps(call), process.stdin)
                process.stdin.flush()
            yield jobs
        finally:
            for job in jobs:
                job.process.terminate()
            for job in jobs:
                job.process.wait()


def _exit_with_parent() -> None:
    """Exit without saving, because the parent's lock on the run is gone and another command may take it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    pickled = pickle.load(sys.stdin.buffer)  # It stays bytes, so that the watch starts before the slow imports.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pickle.loads(pickled)()
