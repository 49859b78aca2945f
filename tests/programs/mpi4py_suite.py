"""Runs the unittest suite in a directory. Each rank lists its outcomes in a file, as it goes.

Further arguments are patterns for the names of the files to run.
"""

import json
import sys
import unittest
from pathlib import Path

from mpi4py import MPI

tests, output, *patterns = sys.argv[1:]


class Outcomes(unittest.TestResult):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def write(self, test, outcome, error=None):
        detail = None if error is None else self._exc_info_to_string(error, test)
        print(json.dumps([test.id(), outcome, detail]), file=self.file, flush=True)

    def startTest(self, test):
        self.write(test, "unfinished")

    def addSuccess(self, test):
        self.write(test, "passed")

    def addSkip(self, test, reason):
        self.write(test, f"skipped: {reason}")

    def addFailure(self, test, error):
        self.write(test, f"failed: {error[0].__name__}", error)

    addError = addExpectedFailure = addFailure

    def addSubTest(self, test, subtest, error):
        if error is not None:
            self.addFailure(test, error)

    def addUnexpectedSuccess(self, test):
        self.write(test, "passed unexpectedly")


with Path(output, f"{MPI.COMM_WORLD.rank}.jsonl").open("w") as file:
    for pattern in patterns or ["test*.py"]:
        unittest.defaultTestLoader.discover(tests, pattern).run(Outcomes(file))
