apiVersion: v1
kind: Service
metadata:
  name: farstack-collector
spec:
  clusterIP: None
  # A collector that is not ready keeps its address. Its peers need its files, and people need its
  # status and metrics to learn the cause.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: farstack-collector
  ports:
    - name: agents
      port: 7420
    - name: https
      port: 7421
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farstack-collector
spec:
  serviceName: farstack-collector
  replicas: 1 # Each has a database of its own; ../kubernetes-clickhouse joins several.
  selector:
    matchLabels:
      app.kubernetes.io/name: farstack-collector
  template:
    metadata:
      labels:
        app.kubernetes.io/name: farstack-collector
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: collector
          image: farstack-collector
          args:
            - --data=/var/lib/farstack
            - --max-size=40G
            # Turn these on for a new installation. They also thin the history that a volume has.
            # - --thin=10:1d,100:2d,1000:3d,10000:7d
            # - --rollup=5m:1d,1h:2d
            - --listen=:7420
            - --http=:7421
            - --tls-cert=/etc/farstack/collector.pem
            - --tls-key=/etc/farstack/collector.key
            - --tokens=/etc/farstack/tokens
          ports:
            - name: agents
              containerPort: 7420
            - name: https
              containerPort: 7421
          # A collector listens only after it has migrated its database, and a migration that is
          # interrupted starts again. This allows it a day.
          startupProbe:
            httpGet:
              path: /healthz
              port: https
              scheme: HTTPS
            timeoutSeconds: 10
            periodSeconds: 10
            failureThreshold: 8640
          livenessProbe:
            httpGet:
              path: /healthz
              port: https
              scheme: HTTPS
            timeoutSeconds: 10
            periodSeconds: 30
            failureThreshold: 10
          # A collector still takes samples while ClickHouse is down, so that must not stop a rollout.
          readinessProbe:
            httpGet:
              path: /readyz?only=storing
              port: https
              scheme: HTTPS
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
            limits:
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/farstack
            - name: credentials
              mountPath: /etc/farstack
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: credentials
          secret:
            secretName: farstack-collector
            defaultMode: 0440
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 50Gi
