"""The load generator against its own server. It checks every reply itself."""

import json

from harness.processes import binary, run


def test_a_boot_storm_of_16384_ranks_completes(io):
    report = json.loads(run(binary("bench"), "--ranks", 16384, "--io", io, "--json"))
    assert (report["scenario"], report["ranks"]) == ("boot", 16384)
    assert report["server_io"] == report["generator_io"] == io
