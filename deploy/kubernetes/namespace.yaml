apiVersion: v1
kind: Namespace
metadata:
  name: farstack
  labels:
    pod-security.kubernetes.io/enforce: privileged # The agent needs hostPID and host paths.
