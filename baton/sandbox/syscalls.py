"""A seccomp filter for the system calls that namespaces and resource limits do not cover."""

import errno
import platform
import socket
import struct

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
# Each call's number on those two machines.
_CLONE = (56, 220)
_MMAP = (9, 222)
_SOCKET = (41, 198)
_REFUSED = {
    # A new user namespace could mount a file system of any size. The flags of clone3 cannot be filtered.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # These hold memory that counts towards no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # The kernel's keyrings are shared with the host.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These reach into other processes or deep into the kernel.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_CLONE_NEWUSER = 0x10000000
_MAP_SHARED, _MAP_ANONYMOUS = 0x01, 0x20
_X32_CALLS = 0x40000000

# Classic BPF. An instruction is (operation, instructions to skip if true, the same if false, operand).
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT, _FOURTH_ARGUMENT = 0, 4, 16, 40  # offsets in the kernel's seccomp_data
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)  # on this error, libraries fall back to older calls


def seccomp_filter() -> bytes:
    machine = MACHINES.index(platform.machine())
    program = [(_LOAD, 0, 0, _ARCH), (_IF_EQUAL, 1, 0, _AUDIT_ARCH[machine]), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32_CALLS), _REFUSE]
    for numbers in _REFUSED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[machine]), _REFUSE]

    clone = [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER), _REFUSE, _ALLOW]
    program += [(_IF_EQUAL, 0, len(clone), _CLONE[machine]), *clone]

    # Shared memory that belongs to no file stays allocated, and uncounted, for as long as one page of it is mapped.
    flags = [(_IF_ANY_BIT, 0, 2, _MAP_SHARED), (_IF_ANY_BIT, 0, 1, _MAP_ANONYMOUS)]
    mmap = [(_LOAD, 0, 0, _FOURTH_ARGUMENT), *flags, _REFUSE, _ALLOW]
    program += [(_IF_EQUAL, 0, len(mmap), _MMAP[machine]), *mmap]

    # A network namespace does not confine every kind of socket, such as a virtual machine's to its host.
    sockets = [(_LOAD, 0, 0, _FIRST_ARGUMENT)]
    for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        sockets += [(_IF_EQUAL, 0, 1, family), _ALLOW]
    sockets.append(_REFUSE)
    program += [(_IF_EQUAL, 0, len(sockets), _SOCKET[machine]), *sockets, _ALLOW]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
