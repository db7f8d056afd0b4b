apiVersion: v1
kind: Namespace
metadata:
  name: farstack
  labels:
    # The agent needs hostPID and host paths. The other pods meet the restricted standard.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
