# Holds model_dir for the jobs in this folder. It must outlive the pods, and any worker may come to lead.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gradwell-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
