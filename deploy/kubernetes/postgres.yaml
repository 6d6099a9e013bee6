# One PostgreSQL server. With one of your own, leave this out and change the inventory's GPUFLEET_DATABASE.
apiVersion: v1
kind: Service
metadata:
  name: postgres
  namespace: gpufleet
spec:
  selector: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: postgres}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
  namespace: gpufleet
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: postgres}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: inventory}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
  namespace: gpufleet
spec:
  serviceName: postgres
  selector:
    matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        # The image's user `postgres`.
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: gpufleet}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: gpufleet, key: POSTGRES_PASSWORD}
            # A volume's own root is not empty, nor this user's.
            - {name: PGDATA, value: /var/lib/postgresql/data/gpufleet}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --port=5432, --username=gpufleet]
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
