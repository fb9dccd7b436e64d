# Census on 1 ps and 2 workers, under Kubeflow's training operator. See docs/kubernetes.md.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: census
spec:
  runPolicy:
    # Every process exits by itself, so this only tidies up after a failure.
    cleanPodPolicy: Running
  tfReplicaSpecs:
    PS:
      replicas: 1
      # Exit codes 1 and 2 fail the job; 137, 138 and 143 recreate the pod.
      restartPolicy: ExitCode
      template: &pod
        spec:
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
            - name: tensorflow # Only a container of this name gets TF_CONFIG.
              image: gradwell:latest
              imagePullPolicy: IfNotPresent
              args:
                - --config=configs/census.json
                - --model_dir=/mnt/models/census
              env:
                - name: GRADWELL_TOKEN
                  valueFrom:
                    secretKeyRef: {name: gradwell, key: token}
              ports:
                - {name: tfjob-port, containerPort: 2222}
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
    Worker:
      replicas: 2
      restartPolicy: ExitCode
      template: *pod
