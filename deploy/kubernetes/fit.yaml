# Four pods fit the rows on a shared volume claim named `rows`, which you provide.
apiVersion: v1
kind: Service
metadata:
  name: eigenstream-fit
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: eigenstream-fit
  ports:
    - {name: rendezvous, port: 29400}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: eigenstream-fit
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20
  template:
    metadata:
      labels:
        app.kubernetes.io/name: eigenstream-fit
    spec:
      subdomain: eigenstream-fit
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
          command:
            - torchrun
            - --nnodes=4 # as many as there are completions
            - --nproc-per-node=1
            - --max-restarts=10
            - --rdzv-backend=c10d
            - --rdzv-endpoint=eigenstream-fit-0.eigenstream-fit:29400
            - -m
            - eigenstream
          args:
            - fit
            - /data/rows
            - --rank=64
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
