"""Lets one job carry many tests: runs a program's `check_` functions and prints the outcomes."""

import contextlib
import json
import sys
import traceback


class Skip(Exception):
    pass


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        if text not in str(error):
            raise AssertionError(f"{text!r} is not in the message") from error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def run(namespace):
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            try:
                check()
                outcome = ["passed", ""]
            except Skip as reason:
                outcome = ["skipped", str(reason)]
            except Exception:
                outcome = ["failed", traceback.format_exc()]
            sys.stdout.write(f"outcome {json.dumps([name, *outcome])}\n")
            sys.stdout.flush()
