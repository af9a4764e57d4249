# For Kubeflow Trainer 2: a runtime, which an administrator applies once, and a TrainJob that uses it.
# They need the image and Secret that kubernetes-job.yaml describes.
#
# A TrainJob's command replaces the runtime's, and the Python SDK writes its own. So the runtime gives
# torchrun its flags as PET_* variables, which is how Trainer gives it the nodes' number and order.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-muster
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        # Trainer finds the training container by this label and these two names.
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                metadata:
                  labels:
                    # What the chart's NetworkPolicy admits by default.
                    muster-client: "true"
                spec:
                  containers:
                    - name: node
                      image: registry.example.com/train:1
                      env:
                        # The chart's release `muster`, in the namespace `muster`.
                        - name: MUSTER_SERVER
                          value: muster.muster.svc:29501
                        # From the TrainJob's namespace, so each team has its own.
                        - name: MUSTER_TOKEN
                          valueFrom:
                            secretKeyRef: {name: muster-token, key: token}
                        # All nodes are pods of one Job, which a restart replaces.
                        - name: MUSTER_LAUNCH_ID
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
                        - name: PET_RDZV_BACKEND
                          value: muster
                        # The TrainJob's name. If it hangs: muster why train-7
                        - name: PET_RDZV_ID
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
                        # MASTER_ADDR is rank 0's pod, whose short host name the others cannot resolve.
                        - name: PET_LOCAL_ADDR
                          valueFrom:
                            fieldRef: {fieldPath: status.podIP}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train-7
spec:
  runtimeRef:
    name: torch-muster
  trainer:
    command: [torchrun, train.py]
    numNodes: 2
    numProcPerNode: 8
    resourcesPerNode:
      limits:
        nvidia.com/gpu: "8"
