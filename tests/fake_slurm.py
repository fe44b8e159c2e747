"""Slurm's commands for one job or array on this machine, and light work to give them.

`python fake_slurm.py COMMAND ARGUMENTS...` keeps its state in the working folder: `pid-JOB` holds the process group of
a job, `state` the state that sacct reports, and `calls` every command.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

COMMANDS = ("sbatch", "srun", "sacct", "scancel", "scontrol")


def option(name, default):
    found = re.search(rf"#SBATCH --{name}=(\S+)", Path("script").read_text())
    return found[1] if found else default


def start(job):
    array, _, index = job.partition("_")
    names = {"SLURM_JOB_ID": array} | ({"SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": index} if index else {})
    with Path("output").open("a") as output:
        subprocess.Popen(["bash", "script"], env=os.environ | names | {"JOB": job}, stdout=output, stderr=output)


def sbatch(script):
    Path("script").write_text(Path(script).read_text())
    last = re.match(r"0-(\d+)", option("array", ""))
    for job in [f"7_{index}" for index in range(int(last[1]) + 1)] if last else ["7"]:
        start(job)
    print("Submitted batch job 7")


def srun(*arguments):
    command = arguments[arguments.index(sys.executable) :]
    tasks = []
    for rank in range(int(option("ntasks", 1))):
        group = tasks[0].pid if tasks else 0
        tasks.append(subprocess.Popen(command, env=os.environ | {"SLURM_PROCID": str(rank)}, process_group=group))
    Path(f"pid-{os.environ['JOB']}").write_text(str(tasks[0].pid))
    for task in tasks:
        task.wait()
    Path(f"pid-{os.environ['JOB']}").unlink()
    with suppress(FileNotFoundError):
        Path(f"requeue-{os.environ['JOB']}").unlink()
        start(os.environ["JOB"])


def sacct(*arguments):
    state = Path("state").read_text() if Path("state").exists() else "RUNNING"
    print(f"JobID|State|NodeList\n7|{state}|here\n7_[0-9]|{state}|here")


def scancel(*jobs, number=signal.SIGTERM):
    for job in jobs:
        with suppress(FileNotFoundError, ProcessLookupError):
            os.killpg(int(Path(f"pid-{job}").read_text()), number)


def scontrol(action, job):
    Path(f"{action}-{job}").touch()


def work():
    """Notes its process and GPUs, and lasts until the file `finish` appears."""
    with Path("started").open("a") as file:
        print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES", "unset"), file=file)
    while not Path("finish").exists():
        time.sleep(0.02)


if __name__ == "__main__":
    with Path("calls").open("a") as calls:
        print(*sys.argv[1:], file=calls)
    globals()[sys.argv[1]](*sys.argv[2:])
