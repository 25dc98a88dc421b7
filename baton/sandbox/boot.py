"""The first process of a sandbox, run as `python -c THIS JOB_FD READY_FD`. It cannot import Baton.

It forks the program and waits for it. When it ends, the kernel kills every other process of the sandbox.
READY_FD is written to and closed before any untrusted code runs, so a program cannot pass for a broken sandbox.
"""

import marshal
import os
import resource
import site
import sys


def wait_for(program: int) -> None:
    """Reaps orphans until the program ends, and then exits with its status, as a shell reports it."""
    while True:
        pid, status = os.wait()
        if pid == program:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def confine(user: int | None, limits: dict[str, int]) -> None:
    if sys.platform == "linux":
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # when the node runs out of memory, the kernel takes this process first
    if user is not None:  # the kernel puts no limit on root's processes
        for stream in (1, 2):
            os.fchmod(stream, 0o622)  # so that /dev/stdout still opens
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, wanted in limits.items():
        kind = getattr(resource, name)
        hard = resource.getrlimit(kind)[1]
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (limit, limit))


def show_error(kind: type[BaseException], error: BaseException, _: object) -> None:
    """Prints the traceback without this file's frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    sys.__excepthook__(kind, error.with_traceback(frames), frames)


def main(job_fd: int, ready_fd: int) -> None:
    if program := os.fork():
        os.close(ready_fd)
        wait_for(program)
    with open(job_fd, "rb") as file:
        job = marshal.load(file)
    confine(job["user"], job["limits"])
    for folder in job["packages"]:
        os.close(os.open(folder, os.O_RDONLY))  # packages that cannot be read are the sandbox's fault
    for name, text in job["files"].items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "w", errors="replace") as script:
            script.write(text)

    path = os.path.abspath("main.py")
    sys.argv = [path]
    sys.path = [os.getcwd(), *sys.path, *job["packages"]]
    os.environ["PYTHONPATH"] = os.pathsep.join(job["packages"])  # for a Python that the program starts
    sys.excepthook = show_error
    site.setquit()
    module = type(sys)("__main__")
    module.__file__ = path
    sys.modules["_boot"] = sys.modules["__main__"]
    sys.modules["__main__"] = module

    os.write(ready_fd, b"ready")
    os.close(ready_fd)
    exec(compile(job["files"]["main.py"], path, "exec"), vars(module))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
