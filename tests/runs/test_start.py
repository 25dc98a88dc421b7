"""Before glibc 2.41, a process can crash if one thread adds an environment variable while another reads one."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import baton, settings

# Writes a line for each variable that is added, and for each that is read on a thread that Python does not know of.
WATCHER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

extern void *PyGILState_GetThisThreadState(void) __attribute__((weak));

static void note(const char *action, const char *name) {
    FILE *log = fopen(LOG, "a");
    fprintf(log, "%d %s %s %s\n", getpid(), gettid() == getpid() ? "main" : "other", action, name);
    fclose(log);
}

char *getenv(const char *name) {
    if (PyGILState_GetThisThreadState && gettid() != getpid() && !PyGILState_GetThisThreadState()) note("reads", name);
    return secure_getenv(name);
}

int setenv(const char *name, const char *value, int replace) {
    int (*real)(const char *, const char *, int) = dlsym(RTLD_NEXT, "setenv");
    if (!secure_getenv(name)) note("adds", name);
    return real(name, value, replace);
}
"""

# Does both things that the watcher must catch. In a healthy run, Ray's own threads may read no variable at all.
OFFENDER = """
import ctypes, os, threading

libc, thread, name = ctypes.CDLL(None), ctypes.c_ulong(), ctypes.c_char_p(b"LOCALDOMAIN")
libc.pthread_create(ctypes.byref(thread), None, libc.getenv, name)
libc.pthread_join(thread, None)
threading.Thread(target=os.putenv, args=("ADDED_LATE", "1")).start()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")


@pytest.fixture
def watcher(tmp_path):
    """The variables that load the watcher into a process, and the file that it writes."""
    log, library = tmp_path / "variables.log", tmp_path / "watcher.so"
    build = ["cc", "-shared", "-fPIC", f'-DLOG="{log}"', "-o", library, "-x", "c", "-"]
    subprocess.run(build, input=WATCHER, text=True, check=True)
    return {"LD_PRELOAD": str(library)}, log


def test_the_watcher_sees_a_read_on_a_native_thread_and_an_addition_off_the_main_one(watcher):
    env, log = watcher
    subprocess.run([sys.executable, "-c", OFFENDER], env=os.environ | env, check=True)
    seen = [line.split()[1:] for line in log.read_text().splitlines()]
    assert seen[-2:] == [["other", "reads", "LOCALDOMAIN"], ["other", "adds", "ADDED_LATE"]]


def test_no_variable_is_added_while_ray_may_be_reading_one(model_folder, tmp_path, monkeypatch, watcher):
    env, log = watcher
    monkeypatch.delenv("GRPC_DNS_RESOLVER", raising=False)  # so that the command must set it itself
    with baton("check", settings(tmp_path, model_folder()), env=env) as check:
        assert check.status() == 0
    lines = [line.split() for line in log.read_text().splitlines()]
    controller = str(check.process.pid)
    assert {thread for process, thread, action, _ in lines if (process, action) == (controller, "adds")} == {"main"}
    assert [process for process, _, action, name in lines if (action, name) == ("reads", "LOCALDOMAIN")] == []
