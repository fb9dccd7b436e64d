# Census on 1 ps and 2 workers, as a JobSet. See docs/kubernetes.md.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: census-set
spec:
  # Gives each pod the name census-set-<role>-0-<index>.census-set.
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  # There is no failurePolicy: the Jobs replace single pods, and a Job that fails ends the set.
  replicatedJobs:
    - name: ps
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 1
          parallelism: 1
          backoffLimit: 20
          # A successor starts only when its predecessor has gone, so no two pods share an index.
          podReplacementPolicy: Failed
          podFailurePolicy: &failures
            rules:
              - action: Ignore
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              # Training failed, or the job is wrong. Any other code gets a new pod.
              - action: FailJob
                onExitCodes: {operator: In, values: [1, 2]}
          template: &pod
            spec:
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
                    - --job_name=$(ROLE)
                    - --task_index=$(JOB_COMPLETION_INDEX)
                    - --ps_hosts=census-set-ps-0-0.census-set:2222
                    - --worker_hosts=census-set-worker-0-0.census-set:2222,census-set-worker-0-1.census-set:2222
                    - --config=configs/census.json
                    - --model_dir=/mnt/models/census-set
                  env:
                    - name: ROLE
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/replicatedjob-name']"}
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
    - name: worker
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 20
          podReplacementPolicy: Failed
          podFailurePolicy: *failures
          template: *pod
