"""What a sandbox is made of: its namespaces, its user, the files that it sees, and how its use is measured."""

import functools
import glob
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

NOBODY = 65534
FOLDER = "/tmp/work"  # the only place that a program can write to, with the rest of its own /tmp
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

# Not the whole of /usr or of a Python's prefix, since projects are kept in places such as /usr/src/app.
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/bin", "/lib", "/lib64")
_SYSTEM_SETTINGS = ("/etc/ld.so.cache", "/etc/alternatives")
_DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")  # mapping /dev/zero would give uncounted memory
_LINKS = {
    "/dev/shm": "/tmp",
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


def package_folders() -> list[str]:
    """Where packages are installed. The rest of `sys.path`, editable installs included, is the user's own code."""
    folders = [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
    return list(dict.fromkeys(os.path.realpath(path) for path in folders if os.path.isdir(path)))


def options(bwrap: str, disk_bytes: int) -> list[str]:
    """Every namespace is new, and the file system starts empty."""
    words = ["--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"]
    words += ["--as-pid-1", "--die-with-parent", "--new-session", "--proc", "/proc"]
    if _can_size_tmpfs(bwrap):
        words += ["--size", str(disk_bytes)]
    words += ["--tmpfs", "/tmp", "--chmod", "1777", "/tmp", "--perms", "0777", "--dir", FOLDER, "--chdir", FOLDER]

    base = os.path.realpath(sys.base_prefix)
    wanted = dict.fromkeys([*_SYSTEM, *_SYSTEM_SETTINGS, f"{base}/lib", f"{base}/lib64", PYTHON, *package_folders()])
    shown = [Path(path) for path in wanted if os.path.exists(path)]
    shown = [path for path in shown if not any(other in path.parents for other in shown)]
    for parent in sorted({parent for path in [*shown, Path(_DEVICES[0])] for parent in path.parents[:-1]}):
        words += ["--dir", str(parent)]  # open to every user, which the host's /root is not
    project = Path.cwd()
    for path in shown:
        words += ["--ro-bind", str(path), str(path)]
        if path.resolve() in project.parents:
            words += _hiding(path / project.relative_to(path.resolve()))
    for device in _DEVICES:
        words += ["--dev-bind", device, device]
    for link, target in _LINKS.items():
        words += ["--symlink", target, link]
    return [*words, "--remount-ro", "/"]


def _hiding(project: Path) -> list[str]:
    """Covers a project that lies inside a folder of libraries, but for the packages that are installed in it."""
    words = ["--tmpfs", str(project)]
    for folder in package_folders():
        if project in Path(folder).parents:
            words += ["--dir", folder, "--ro-bind", folder, folder]
    return [*words, "--remount-ro", str(project)]


@functools.cache
def _can_size_tmpfs(bwrap: str) -> bool:
    """Ubuntu 22.04's bubblewrap cannot. There the disk limit rests on `disk_in_use` and the limit on a file's size."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True, check=False).stdout


def must_leave_root() -> bool:
    """Whether this is root with a `nobody` to become. The root of a container that maps one user is not real."""
    if os.getuid() != 0:
        return False
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(first <= NOBODY < first + count for first, _, count in ranges)


def map_users(first_process: int) -> None:
    """Root sets the sandbox up, since only root may reach the Python in /root. The program then runs as nobody."""
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{first_process}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")


def memory_in_use(first_process: int) -> int:
    """The resident bytes of all the sandbox's processes, as its own /proc lists them."""
    pages = 0
    for process in glob.glob(f"/proc/{first_process}/root/proc/[0-9]*"):
        for thread in glob.glob(f"{process}/task/*/statm"):  # a main thread that has exited reports nothing
            with suppress(OSError, IndexError):
                if resident := int(Path(thread).read_text().split()[1]):
                    pages += resident
                    break
    return pages * os.sysconf("SC_PAGE_SIZE")


def disk_in_use(first_process: int) -> int:
    """The bytes in the sandbox's /tmp. Each file counts a block more, since an empty one takes memory too."""
    try:
        usage = os.statvfs(f"/proc/{first_process}/root/tmp")
    except OSError:  # it has just ended
        return 0
    return (usage.f_blocks - usage.f_bfree + usage.f_files - usage.f_ffree) * usage.f_frsize
