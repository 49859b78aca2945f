"""Becomes its arguments, which others may then trace even where kernel.yama.ptrace_scope is 1."""

import ctypes
import os
import sys

PR_SET_PTRACER, ANYBODY = 0x59616D61, ctypes.c_long(-1)
ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANYBODY, 0, 0, 0)
os.execv(sys.argv[1], sys.argv[1:])
