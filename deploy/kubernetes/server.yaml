# Each server has a Service of its own. One that balanced calls over both would split a job's rows.
apiVersion: v1
kind: Service
metadata:
  name: eigenstream
spec:
  selector:
    statefulset.kubernetes.io/pod-name: eigenstream-0
  ports:
    - {name: grpc, port: 7750, targetPort: grpc}
    - {name: metrics, port: 7751, targetPort: metrics}
---
apiVersion: v1
kind: Service
metadata:
  name: eigenstream-1
spec:
  selector:
    statefulset.kubernetes.io/pod-name: eigenstream-1
  ports:
    - {name: grpc, port: 7750, targetPort: grpc}
    - {name: metrics, port: 7751, targetPort: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: eigenstream
spec:
  serviceName: eigenstream
  replicas: 2 # as many as there are Services above
  selector:
    matchLabels:
      app.kubernetes.io/name: eigenstream-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: eigenstream-server
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: eigenstream
          command: [eigenstream, serve]
          args:
            - --listen=0.0.0.0:7750
            - --metrics=0.0.0.0:7751
            - --state=/var/lib/eigenstream
            - --token-file=/etc/eigenstream/token
            - --tls-cert=/etc/eigenstream/tls.crt
            - --tls-key=/etc/eigenstream/tls.key
          ports:
            - {name: grpc, containerPort: 7750}
            - {name: metrics, containerPort: 7751}
          # The kubelet's gRPC probe speaks no TLS. A scrape needs the hub's lock, so it shows life.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            tcpSocket: {port: grpc}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi} # the server's budget is half of this
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/eigenstream}
            - {name: secret, mountPath: /etc/eigenstream, readOnly: true}
      volumes:
        - name: secret
          secret: {secretName: eigenstream, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi} # twice the memory budget, for the previous checkpoints
