"""The system calls that the sandbox refuses, as a seccomp program.

With no second process, one limit on address space bounds all of the code's memory. A limit on the number of
processes would not do: the kernel does not apply it to root, which is who runs most containers.
"""

import errno
import struct

ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}  # its id, and its column below
_CLONE, _CLONE3, _CLONE_THREAD = (56, 220), 435, 0x10000
_REFUSED = {
    "fork": (57, None),
    "vfork": (58, None),
    "socket": (41, 198),  # a network namespace does not confine every kind, such as vsock
    # Memory that is not counted as address space.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # Ways to gain privileges, to outlive the host process, or to reach parts of the kernel that are shared.
    "unshare": (272, 97),
    "setns": (308, 268),
    "prctl": (157, 167),
    "ptrace": (101, 117),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL, _X32 = 0x7FFF0000, 0x00050000, 0x40000000


def program(machine: str) -> bytes:
    architecture, column = ARCHITECTURES[machine]
    refuse = (_RETURN, 0, 0, _FAIL | errno.EPERM)
    # Each is an operation, how many to skip if it holds, how many if not, and an operand.
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            steps += [(_IF_EQUAL, 0, 1, number), refuse]
    # The flags of clone3 cannot be inspected. Told that it does not exist, libc uses clone.
    steps += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    steps += [(_IF_EQUAL, 0, 3, _CLONE[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    steps += [(_IF_SET, 1, 0, _CLONE_THREAD), refuse, (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("=HBBI", *step) for step in steps)
