# Two workers feed a live job on both servers. Put your own program in place of the demo.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: eigenstream-live
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: eigenstream-live
  template:
    metadata:
      labels:
        app.kubernetes.io/name: eigenstream-live
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: eigenstream
          command: [eigenstream, demo]
          args: ["--server=eigenstream:7750,eigenstream-1:7750"]
          env:
            - {name: EIGENSTREAM_TOKEN_FILE, value: /etc/eigenstream/token}
            - {name: EIGENSTREAM_TLS_CA, value: /etc/eigenstream/tls.crt}
            - {name: OMP_NUM_THREADS, value: "1"}
          resources:
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/eigenstream, readOnly: true}
      volumes:
        - name: secret
          secret:
            secretName: eigenstream
            defaultMode: 0440
            items: # not the servers' key
              - {key: token, path: token}
              - {key: tls.crt, path: tls.crt}
