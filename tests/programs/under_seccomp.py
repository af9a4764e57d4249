"""under_seccomp.py PROFILE COMMAND...: runs a command under a container runtime's seccomp profile.

It loads the profile with libseccomp, as runc does, and knows only the parts that ours uses.
"""

import ctypes
import json
import os
import sys

ACTIONS = {
    "SCMP_ACT_ALLOW": 0x7FFF0000,
    "SCMP_ACT_ERRNO": 0x50000,
    "SCMP_ACT_KILL_PROCESS": 1 << 31,
}
OPERATORS = {"SCMP_CMP_MASKED_EQ": 7}
UNKNOWN_CALL = -1


class Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("op", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("valueTwo", ctypes.c_uint64),
    )


def action(name, errno):
    return ctypes.c_uint32(ACTIONS[name] | (errno if name == "SCMP_ACT_ERRNO" else 0))


def load(profile):
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    default = action(profile["defaultAction"], profile["defaultErrnoRet"])
    context = ctypes.c_void_p(library.seccomp_init(default))
    for rule in profile["syscalls"]:
        tests = [Comparison(**it | {"op": OPERATORS[it["op"]]}) for it in rule.get("args", [])]
        arguments = (len(tests), (Comparison * len(tests))(*tests))
        for name in rule["names"]:
            call = library.seccomp_syscall_resolve_name(name.encode())
            assert call != UNKNOWN_CALL, name
            verdict = action(rule["action"], rule.get("errnoRet"))
            assert library.seccomp_rule_add_array(context, verdict, call, *arguments) == 0, name
    assert library.seccomp_load(context) == 0


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        load(json.load(file))
    os.execvp(sys.argv[2], sys.argv[2:])
