apiVersion: v1
kind: Service
metadata:
  name: gateway
  namespace: gpufleet
spec:
  selector: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: gateway}
  ports:
    - {name: https, port: 7410, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  namespace: gpufleet
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: gpufleet
          args:
            - gateway
            - --listen=0.0.0.0:7410
            - --tls
            - --server=inventory.gpufleet.svc:7411
            - --allow-host=gateway.gpufleet.svc
          ports:
            - {name: https, containerPort: 7410}
          readinessProbe:
            httpGet: &check {scheme: HTTPS, port: https, path: /healthz}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: *check
            timeoutSeconds: 10
            periodSeconds: 30
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpufleet, readOnly: true}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: state}
