"""The base class of tests that start processes."""

import unittest


class ProcessTestCase(unittest.TestCase):
    maxDiff = None

    def run(self, result=None):
        try:
            return super().run(result)
        finally:
            self.doCleanups()  # unittest skips them after an interrupt.
