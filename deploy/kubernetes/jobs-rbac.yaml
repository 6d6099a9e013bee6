# What gpufleet needs besides rbac.yaml, to run jobs for a fleet with `namespace: gpufleet-jobs`.
# It is not part of kustomization.yaml. See docs/kubernetes.md.
#
# Whoever may create a Job can have it read any Secret of its namespace, so keep nothing else in this one.
apiVersion: v1
kind: Namespace
metadata:
  name: gpufleet-jobs
  labels:
    # Users' pods meet it. It refuses an admin's --privileged and host namespaces.
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufleet-jobs
  namespace: gpufleet-jobs
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [""]
    # A cancel shortens a running pod's deadline, which keeps its log, and deletes a pod that has not started.
    resources: [pods]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    # A job's environment and its logins to registries. They are never read back.
    resources: [secrets]
    verbs: [create, delete]
  - apiGroups: [""]
    # Only an event tells why a quota or a policy has refused a pod.
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    # Only for GPUs that Dynamic Resource Allocation hands out.
    resources: [resourceclaimtemplates]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufleet-jobs
  namespace: gpufleet-jobs
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpufleet-jobs
subjects:
  - kind: ServiceAccount
    name: gpufleet
    namespace: gpufleet
