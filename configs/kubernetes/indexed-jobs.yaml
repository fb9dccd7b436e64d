# Census on 1 ps and 2 workers, with no operator. See docs/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: census
spec:
  # Gives each pod the name <job>-<index>.census.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {gradwell-job: census}
  ports:
    - {name: grpc, port: 2222}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: census-ps
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimit: 20
  # A successor starts only when its predecessor has gone, so no two pods share an index.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Training failed, or the job is wrong. Any other code gets a new pod.
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    metadata:
      labels: {gradwell-job: census}
    spec:
      subdomain: census
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      automountServiceAccountToken: false
      # Time for a checkpoint between SIGTERM and SIGKILL.
      terminationGracePeriodSeconds: 60
      # By default fsGroup is not applied to a ReadWriteMany volume. A server that refuses the chown
      # has set the owner itself.
      initContainers:
        - name: own-volume
          image: gradwell:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "chown 65532:65532 /mnt/models || true"]
          resources:
            limits: {cpu: "1", memory: 64Mi}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: models, mountPath: /mnt/models}
      containers:
        - name: gradwell
          image: gradwell:latest
          imagePullPolicy: IfNotPresent
          args:
            - --job_name=ps
            - --task_index=$(JOB_COMPLETION_INDEX)
            - --ps_hosts=census-ps-0.census:2222
            - --worker_hosts=census-worker-0.census:2222,census-worker-1.census:2222
            - --config=configs/census.json
            - --model_dir=/mnt/models/census-indexed
          env:
            - name: GRADWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: gradwell, key: token}
          ports:
            - {name: grpc, containerPort: 2222}
          startupProbe: {grpc: {port: 2222}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {grpc: {port: 2222}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          # The CPU limit sets the number of compute threads.
          resources:
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /mnt/models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: gradwell-models}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: census-worker
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  # A successor starts only when its predecessor has gone, so no two pods share an index.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Training failed, or the job is wrong. Any other code gets a new pod.
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    metadata:
      labels: {gradwell-job: census}
    spec:
      subdomain: census
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      automountServiceAccountToken: false
      # Time for a checkpoint between SIGTERM and SIGKILL.
      terminationGracePeriodSeconds: 60
      # By default fsGroup is not applied to a ReadWriteMany volume. A server that refuses the chown
      # has set the owner itself.
      initContainers:
        - name: own-volume
          image: gradwell:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "chown 65532:65532 /mnt/models || true"]
          resources:
            limits: {cpu: "1", memory: 64Mi}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: models, mountPath: /mnt/models}
      containers:
        - name: gradwell
          image: gradwell:latest
          imagePullPolicy: IfNotPresent
          args:
            - --job_name=worker
            - --task_index=$(JOB_COMPLETION_INDEX)
            - --ps_hosts=census-ps-0.census:2222
            - --worker_hosts=census-worker-0.census:2222,census-worker-1.census:2222
            - --config=configs/census.json
            - --model_dir=/mnt/models/census-indexed
          env:
            - name: GRADWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: gradwell, key: token}
          ports:
            - {name: grpc, containerPort: 2222}
          startupProbe: {grpc: {port: 2222}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {grpc: {port: 2222}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          # The CPU limit sets the number of compute threads.
          resources:
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /mnt/models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: gradwell-models}
