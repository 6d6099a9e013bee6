# All that gpufleet needs of a cluster: to list and watch nodes, pods, and DRA's slices and claims.
apiVersion: v1
kind: Namespace
metadata:
  name: gpufleet
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpufleet
  namespace: gpufleet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-reader
rules:
  - apiGroups: [""]
    # Without pods the nodes still show, and it is unknown which GPUs are busy.
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    # Without these, GPUs that Dynamic Resource Allocation hands out are not seen.
    resources: [resourceslices, resourceclaims]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-reader
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpufleet-reader
subjects:
  - kind: ServiceAccount
    name: gpufleet
    namespace: gpufleet
