"""Writes the dashboards' JSON into the directory given, or else into dashboards/.

"$(python3 tests/harness/environments.py grafana-sdk)/bin/python" grafana/generate.py
"""

import argparse
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

import job
import pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    committed = Path(__file__).with_name("dashboards")
    parser.add_argument("directory", nargs="?", type=Path, default=committed)
    directory = parser.parse_args().directory

    for dashboard in (pool.dashboard().build(), job.dashboard().build()):
        for number, panel in enumerate(dashboard.panels or [], start=1):
            panel.id_val = number
        text = JSONEncoder(sort_keys=True, indent=2).encode(dashboard)
        (directory / f"{dashboard.uid}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
