"""The folders that hold what each release wrote."""

import json

from tests.support.processes import ROOT

RELEASES = FIRST, SECOND, THIRD = [ROOT / "tests/released" / commit for commit in ("c21d359", "67afed9", "b392015")]


def pinned(release, name):
    return json.loads((release / name).read_text())
