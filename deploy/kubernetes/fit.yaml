# Four pods fit the rows on a shared volume claim named `rows`, which you provide. The server leases
# them the shards, so a pod may be lost, replaced or added at any time.
apiVersion: batch/v1
kind: Job
metadata:
  name: eigenstream-fit
spec:
  parallelism: 4
  backoffLimit: 20
  template:
    metadata:
      labels:
        app.kubernetes.io/name: eigenstream-fit
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: fit
          image: eigenstream
          command: [eigenstream, fit]
          args:
            - /data/rows
            - --rank=64
            - --shards=12 # three for each pod
            - --out=/data/subspace.safetensors
            - --server=eigenstream:7750
            - --token-file=/etc/eigenstream/token
            - --tls-ca=/etc/eigenstream/tls.crt
          env:
            - {name: OMP_NUM_THREADS, value: "4"}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: rows, mountPath: /data}
            - {name: secret, mountPath: /etc/eigenstream, readOnly: true}
      volumes:
        - name: rows
          persistentVolumeClaim: {claimName: rows}
        - name: secret
          secret:
            secretName: eigenstream
            defaultMode: 0440
            items: # not the server's key
              - {key: token, path: token}
              - {key: tls.crt, path: tls.crt}
