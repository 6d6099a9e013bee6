# gpufleet in a cluster. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - postgres.yaml
  - inventory.yaml
  - gateway.yaml
  - shim.yaml
images:
  # Build the Dockerfile, push it to a registry of yours, and name it here.
  - name: gpufleet
    newName: gpufleet
    newTag: latest
patches:
  # For the shim. Every other pod meets the `restricted` standard.
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: gpufleet
        labels:
          pod-security.kubernetes.io/enforce: privileged
