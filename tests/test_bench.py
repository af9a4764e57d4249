"""The load generator against its own server. It checks every reply itself."""

import json

from harness.processes import binary, run


def test_a_boot_storm_of_16384_ranks_completes(io):
    report = json.loads(run(binary("bench"), "--ranks", 16384, "--io", io, "--json"))
    [result] = report["results"]
    assert (result["scenario"], result["ranks"]) == ("boot", 16384)
    assert result["runs"][0]["server_io"] == report["setup"]["generator_io"] == io
