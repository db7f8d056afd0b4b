apiVersion: v1
kind: Service
metadata:
  name: farstack-web
spec:
  selector:
    app.kubernetes.io/name: farstack-web
  ports:
    - name: https
      port: 7421
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: farstack-web
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: farstack-web
  template:
    metadata:
      labels:
        app.kubernetes.io/name: farstack-web
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: web
          image: farstack-collector # kustomization.yaml replaces this with the collectors' image.
          command: [farstack, serve]
          args:
            - --http=:7421
            - --tls-cert=/etc/farstack/collector.pem
            - --tls-key=/etc/farstack/collector.key
            - --tokens=/etc/farstack/tokens
            - --clickhouse=$(CLICKHOUSE_URL)
            - --clickhouse-credentials=/etc/farstack/clickhouse
          env:
            - name: CLICKHOUSE_URL
              valueFrom:
                configMapKeyRef:
                  name: farstack-clickhouse
                  key: url
          ports:
            - name: https
              containerPort: 7421
          livenessProbe:
            httpGet:
              path: /healthz
              port: https
              scheme: HTTPS
            timeoutSeconds: 10
            periodSeconds: 30
            failureThreshold: 10
          # With /readyz, every replica would leave the Service when ClickHouse is down, and people
          # would get no answer instead of the cause.
          readinessProbe:
            httpGet:
              path: /healthz
              port: https
              scheme: HTTPS
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: credentials
              mountPath: /etc/farstack
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: credentials
          secret:
            secretName: farstack-web
            defaultMode: 0440
        - name: tmp
          emptyDir: {}
