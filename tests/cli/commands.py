"""Run the command as its entry point does, but in this process, which has imported torch already."""

import contextlib
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

from torchkeep.cli.app import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def torchkeep(*words):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["torchkeep", *map(str, words)]),
        mock.patch("logging.basicConfig"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
