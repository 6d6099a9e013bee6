# The certificate authority and the admin token, which the replicas and the gateway share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: state
  namespace: gpufleet
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
# The inventory puts its ca.crt here when it starts.
apiVersion: v1
kind: ConfigMap
metadata:
  name: authority
  namespace: gpufleet
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: inventory
  namespace: gpufleet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: publish-authority
  namespace: gpufleet
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [authority]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: publish-authority
  namespace: gpufleet
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: publish-authority}
subjects:
  - {kind: ServiceAccount, name: inventory, namespace: gpufleet}
---
# Lets a fleet file follow this cluster's nodes, with no kubeconfig.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-inventory
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-reader}
subjects:
  - {kind: ServiceAccount, name: inventory, namespace: gpufleet}
---
apiVersion: v1
kind: Service
metadata:
  name: inventory
  namespace: gpufleet
spec:
  selector: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: inventory}
  ports:
    - {name: grpc, port: 7411, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inventory
  namespace: gpufleet
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: inventory}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inventory
  namespace: gpufleet
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: inventory}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: inventory}
    spec:
      serviceAccountName: inventory
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: inventory}
      containers:
        - name: inventory
          image: gpufleet
          args:
            - inventory
            - --listen=0.0.0.0:7411
            - --tls
            - --tls-name=inventory.gpufleet.svc
            - --tls-name=gateway.gpufleet.svc
          env:
            - {name: GPUFLEET_DATABASE, value: "postgresql://gpufleet@postgres.gpufleet.svc:5432/gpufleet"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: gpufleet, key: POSTGRES_PASSWORD}
            - name: GPUFLEET_JOIN_TOKEN
              valueFrom:
                secretKeyRef: {name: gpufleet, key: GPUFLEET_JOIN_TOKEN}
          ports:
            - {name: grpc, containerPort: 7411}
          lifecycle:
            postStart:
              exec:
                command: [python, /opt/gpufleet/publish_authority.py, authority, /etc/gpufleet/ca.crt]
          startupProbe:
            exec: &check
              command: [python, /opt/gpufleet/healthcheck.py, "127.0.0.1:7411"]
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            exec: *check
            timeoutSeconds: 10
          livenessProbe:
            exec: *check
            timeoutSeconds: 10
            periodSeconds: 30
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            # Every replica holds the whole fleet, and may have to follow all of it.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpufleet}
            - {name: authority, mountPath: /etc/gpufleet, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: state}
        - name: authority
          configMap: {name: authority}
        - name: tmp
          emptyDir: {}
