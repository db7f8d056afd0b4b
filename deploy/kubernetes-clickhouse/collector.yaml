# The headless Service gives its one name the address of each collector.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farstack-collector
spec:
  replicas: 3
  podManagementPolicy: Parallel
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: farstack-collector
      containers:
        - name: collector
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
            - --peers=https://farstack-collector.farstack.svc:7421
            - --peers-ca=/etc/farstack/ca.pem
            - --peers-token-file=/etc/farstack/read.token
            - --clickhouse=$(CLICKHOUSE_URL)
            - --clickhouse-credentials=/etc/farstack/clickhouse
            # - --clickhouse-cluster=NAME
          env:
            - name: CLICKHOUSE_URL
              valueFrom:
                configMapKeyRef:
                  name: farstack-clickhouse
                  key: url
