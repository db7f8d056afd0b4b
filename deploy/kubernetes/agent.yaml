apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: farstack-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: farstack-agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: farstack-agent
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: farstack-agent
          args:
            - --collector=farstack-collector.farstack.svc:7420
            - --tls-ca=/etc/farstack/ca.pem
            - --token-file=/etc/farstack/agent.token
            - --spool=/var/lib/farstack-agent
          env:
            - name: FARSTACK_HOST
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            runAsUser: 0 # Kubernetes gives added capabilities to no other user.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # Only Linux 5.10 needs SYS_RESOURCE, to raise the locked memory limit for BPF tables.
              # SYS_ADMIN is needed where kernel.perf_event_paranoid is above 2, as on Debian and
              # Ubuntu, and before Linux 5.9.
              add: [PERFMON, BPF, IPC_LOCK, SYSLOG, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE,
                    SYS_RESOURCE, SYS_ADMIN]
            # The runtimes' default profiles can forbid perf_event_open, bpf, and reading the /proc
            # files of processes outside the container.
            seccompProfile:
              type: Unconfined
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: credentials
              mountPath: /etc/farstack
              readOnly: true
            - name: pod-names
              mountPath: /var/log/pods
              readOnly: true
            - name: container-names
              mountPath: /var/log/containers
              readOnly: true
            - name: tracepoints
              mountPath: /sys/kernel/tracing
              readOnly: true
            - name: spool
              mountPath: /var/lib/farstack-agent
      volumes:
        - name: credentials
          secret:
            secretName: farstack-agent
            defaultMode: 0400
        - name: pod-names
          hostPath:
            path: /var/log/pods
        - name: container-names
          hostPath:
            path: /var/log/containers
        - name: tracepoints
          hostPath:
            path: /sys/kernel/tracing
        - name: spool
          hostPath:
            path: /var/lib/farstack-agent
            type: DirectoryOrCreate
