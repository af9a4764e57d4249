# Two nodes of eight GPUs. The pods find each other through the server, so none needs a Service or
# a stable name. The labels used here need Kubernetes 1.27 or later.
#
# The image needs PyTorch and the muster-rendezvous wheel. Muster unpacks its Python shim into
# ~/.cache or /tmp, so with readOnlyRootFilesystem, mount an emptyDir on one of them.
#
# The tenant's token comes from:
#   kubectl create secret generic muster-token --from-file=token=vision.token
apiVersion: batch/v1
kind: Job
metadata:
  name: train-7
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 3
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
            - --rdzv-id=$(JOB_NAME)
            - --local-addr=$(POD_IP)
            - --nnodes=2
            - --nproc-per-node=8
            - --max-restarts=3
            - train.py
          env:
            # The chart's release `muster`, in the namespace `muster`.
            - name: MUSTER_SERVER
              value: muster.muster.svc:29501
            - name: MUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: muster-token, key: token}
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            # The same in every pod of this Job, and in no other. So a Job of this name in another
            # namespace, or one that is deleted and made again, never shares its keys.
            - name: MUSTER_LAUNCH_ID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            # Gives the nodes their order, and lets `muster why` say which one is missing.
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            # MASTER_ADDR is rank 0's pod, whose host name the others cannot resolve.
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          resources:
            limits:
              nvidia.com/gpu: 8
