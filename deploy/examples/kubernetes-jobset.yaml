# Two nodes of eight GPUs, each a Job of its own. When one fails, JobSet starts them all again.
# It needs JobSet 0.9 or later, and the image and Secret that kubernetes-job.yaml describes.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train-7
spec:
  failurePolicy:
    maxRestarts: 3
  replicatedJobs:
    - name: node
      replicas: 2
      template:
        spec:
          completions: 1
          parallelism: 1
          backoffLimit: 0
          template:
            metadata:
              labels:
                # What the chart's NetworkPolicy admits by default.
                muster-client: "true"
            spec:
              restartPolicy: Never
              containers:
                - name: train
                  image: registry.example.com/train:1
                  command:
                    - torchrun
                    - --rdzv-backend=muster
                    # If it hangs: muster why train-7
                    - --rdzv-id=$(JOBSET_NAME)
                    - --local-addr=$(POD_IP)
                    - --nnodes=2
                    - --nproc-per-node=8
                    - train.py
                  env:
                    # The chart's release `muster`, in the namespace `muster`.
                    - name: MUSTER_SERVER
                      value: muster.muster.svc:29501
                    - name: MUSTER_TOKEN
                      valueFrom:
                        secretKeyRef: {name: muster-token, key: token}
                    - name: JOBSET_NAME
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
                    - name: JOBSET_UID
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-uid']"}
                    - name: RESTARTS
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/restart-attempt']"}
                    # A Job's uid would differ between the nodes. The count keeps a restart's pods
                    # apart from old ones that are still stopping.
                    - name: MUSTER_LAUNCH_ID
                      value: $(JOBSET_UID).$(RESTARTS)
                    # Gives the nodes their order, and lets `muster why` say which one is missing.
                    - name: NODE_RANK
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/job-index']"}
                    # MASTER_ADDR is rank 0's pod, whose short host name the others cannot resolve.
                    - name: POD_IP
                      valueFrom:
                        fieldRef: {fieldPath: status.podIP}
                  resources:
                    limits:
                      nvidia.com/gpu: 8
