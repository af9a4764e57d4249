"""Checks files of Kubernetes objects against their makers' schemas, and prints them as JSON."""

import json
import sys
from pathlib import Path

import kubernetes_validate
import yaml

# Kubeflow's package of API models has JobSet's too.
MODELS = {
    ("jobset.x-k8s.io/v1alpha2", "JobSet"): "JobsetV1alpha2JobSet",
    ("trainer.kubeflow.org/v1alpha1", "TrainJob"): "TrainerV1alpha1TrainJob",
    ("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime"): (
        "TrainerV1alpha1ClusterTrainingRuntime"
    ),
}

objects = [it for path in sys.argv[1:] for it in yaml.safe_load_all(Path(path).read_text()) if it]
for manifest in objects:
    if model := MODELS.get((manifest["apiVersion"], manifest["kind"])):
        # Slow to import, and most callers have no such object.
        from kubeflow_trainer_api import models

        # A model drops the fields that it does not know.
        understood = getattr(models, model).from_dict(manifest).to_dict()
        assert understood == manifest, f"{model} takes only {understood}"
    # The Prometheus operator's kinds are not part of Kubernetes.
    elif not manifest["apiVersion"].startswith("monitoring.coreos.com/"):
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
json.dump(objects, sys.stdout)
