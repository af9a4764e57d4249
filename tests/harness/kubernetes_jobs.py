"""Stands in for JobSet's and Kubeflow Trainer's controllers, as far as the Jobs that they make.

It covers only the fields that the examples use.
"""

import copy

ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"
INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def jobs_of(objects, uid, restarts):
    """For an example's objects. A JobSet has that uid, and has restarted so many times."""
    match copy.deepcopy(objects):
        case [{"kind": "Job"}] as jobs:
            return jobs
        case [{"kind": "JobSet", "metadata": {"name": name}, "spec": spec}]:
            return list(jobset_jobs(name, spec, uid, restarts))
        case [{"kind": "ClusterTrainingRuntime"} as runtime, {"kind": "TrainJob"} as job]:
            spec = trainer_jobset(runtime, job)
            return list(jobset_jobs(job["metadata"]["name"], spec, uid, restarts))
    raise AssertionError(f"no controller takes {objects}")


def jobset_jobs(name, spec, uid, restarts):
    for replicated in spec["replicatedJobs"]:
        for index in range(replicated.get("replicas", 1)):
            job = {"completionMode": "Indexed"} | copy.deepcopy(replicated["template"]["spec"])
            pod = job["template"]
            pod["spec"] = {"restartPolicy": "OnFailure", "subdomain": name} | pod["spec"]
            labels = {"jobset-name": name, "jobset-uid": uid}
            labels |= {"restart-attempt": str(restarts), "job-index": str(index)}
            pod["metadata"]["labels"] |= {f"jobset.sigs.k8s.io/{k}": v for k, v in labels.items()}
            yield {"metadata": {"name": f"{name}-{replicated['name']}-{index}"}, "spec": job}


def trainer_jobset(runtime, train_job):
    name, trainer = train_job["metadata"]["name"], train_job["spec"]["trainer"]
    assert train_job["spec"]["runtimeRef"] == {"name": runtime["metadata"]["name"]}
    assert "torch" in runtime["spec"]["mlPolicy"]
    jobset = runtime["spec"]["template"]["spec"]
    [replicated] = jobset["replicatedJobs"]
    job = replicated["template"]
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert job["metadata"]["labels"][ANCESTOR] == "trainer"
    assert replicated["name"] == container["name"] == "node"

    job["spec"] |= dict.fromkeys(["completions", "parallelism"], trainer["numNodes"])
    container |= {"command": trainer["command"], "resources": trainer["resourcesPerNode"]}
    container["env"] += [
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": str(trainer["numProcPerNode"])},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX}}},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    return jobset
