"""Checks files of Kubernetes objects against the API's schemas, and prints the objects as JSON."""

import json
import sys
from pathlib import Path

import kubernetes_validate
import yaml

objects = [it for path in sys.argv[1:] for it in yaml.safe_load_all(Path(path).read_text()) if it]
for manifest in objects:
    # The Prometheus operator's kinds are not part of Kubernetes.
    if not manifest["apiVersion"].startswith("monitoring.coreos.com/"):
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
json.dump(objects, sys.stdout)
