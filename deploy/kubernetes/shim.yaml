# A shim on every Linux node. Add to the nodeSelector to narrow that.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shim
  namespace: gpufleet
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: shim}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpufleet, app.kubernetes.io/component: shim}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      # GPU nodes are often tainted, and a sick node is the one to look at.
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # The shim opens the GPUs and the kernel's log, and sees which process holds which GPU.
      securityContext: {runAsUser: 0, runAsGroup: 0}
      initContainers:
        # Only this container has the join token.
        - name: join
          image: gpufleet
          args:
            - join
            - auto
            - $(NODE_IP):7412
            - --name=$(NODE_NAME)
            - --fleet=daemonset
            # Kubernetes hands out this node's GPUs, so gpufleet must not.
            - --observe-only
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: GPUFLEET_STATE_DIR, value: /var/lib/gpufleet-shim}
            - {name: GPUFLEET_SERVER, value: "inventory.gpufleet.svc:7411"}
            - {name: GPUFLEET_CA_CERT, value: /etc/gpufleet/ca.crt}
            - name: GPUFLEET_TOKEN
              valueFrom:
                secretKeyRef: {name: gpufleet, key: GPUFLEET_JOIN_TOKEN}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpufleet-shim}
            - {name: authority, mountPath: /etc/gpufleet, readOnly: true}
      containers:
        - name: shim
          image: gpufleet
          args: [shim, "--listen=0.0.0.0:7412", --tls, --root=/host]
          env:
            - {name: GPUFLEET_STATE_DIR, value: /var/lib/gpufleet-shim}
          ports:
            - {name: grpc, containerPort: 7412}
          startupProbe:
            exec: &check
              command: [python, /opt/gpufleet/healthcheck.py, "unix:/var/lib/gpufleet-shim/shim.sock"]
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 24
          livenessProbe:
            exec: *check
            timeoutSeconds: 10
            # Seldom, as a check starts Python, which costs more than the shim at rest.
            periodSeconds: 120
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            # The vendors' tools count too.
            limits: {memory: 512Mi}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpufleet-shim}
            # The GPU Operator mounts its driver later than this pod may start.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # The node's key outlives the pod, so that the node stays one instance.
        - name: state
          hostPath: {path: /var/lib/gpufleet-shim, type: DirectoryOrCreate}
        - name: host
          hostPath: {path: /, type: Directory}
        # With `items`, the pod waits until the inventory has put the certificate there.
        - name: authority
          configMap:
            name: authority
            items:
              - {key: ca.crt, path: ca.crt}
        - name: tmp
          emptyDir: {}
