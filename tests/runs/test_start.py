"""Before glibc 2.41, a process can crash if one thread adds an environment variable while another reads one."""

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


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_no_variable_is_added_while_ray_may_be_reading_one(model_folder, tmp_path, monkeypatch):
    log, library = tmp_path / "variables.log", tmp_path / "watcher.so"
    build = ["cc", "-shared", "-fPIC", f'-DLOG="{log}"', "-o", library, "-x", "c", "-"]
    subprocess.run(build, input=WATCHER, text=True, check=True)
    monkeypatch.delenv("GRPC_DNS_RESOLVER", raising=False)  # so that the command must set it itself
    with baton("check", settings(tmp_path, model_folder()), env={"LD_PRELOAD": str(library)}) as check:
        assert check.status() == 0
    lines = [line.split() for line in log.read_text().splitlines()]
    controller = str(check.process.pid)
    assert {thread for process, thread, action, _ in lines if (process, action) == (controller, "adds")} == {"main"}
    assert any(action == "reads" for _, _, action, _ in lines)  # so the watcher does see Ray's threads
    assert [process for process, _, action, name in lines if (action, name) == ("reads", "LOCALDOMAIN")] == []
