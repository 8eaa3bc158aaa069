apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - fit.yaml
  - live.yaml
images:
  - name: eigenstream
    newName: eigenstream # where you pushed the image
    newTag: cpu
# docs/operations.md shows how to make these three files.
secretGenerator:
  - name: eigenstream
    files:
      - secrets/token
      - secrets/tls.crt
      - secrets/tls.key
