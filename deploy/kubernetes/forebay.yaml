# Three servers on your PostgreSQL, reached at http://forebay:4710. Any of them can be lost with its disk.
# It needs Kubernetes 1.30 or later.
#
#   kubectl create secret generic forebay \
#     --from-literal=store=postgres://forebay:PASSWORD@db:5432/shop \
#     --from-literal=operator-token="$(openssl rand -hex 32)" \
#     --from-literal=prometheus-token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes/forebay.yaml
#
# A changed ConfigMap or Secret reaches the pods' files within a minute or two. Then, in each pod:
#
#   kubectl exec POD -- sh -c 'forebay diff --strict && kill -HUP 1'
#
# A pod that has yet to reload knows only the old operator token, so a new one needs `kill -HUP 1` alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: forebay
data:
  forebay.toml: |
    [server]
    listen = "0.0.0.0:4710"
    # With IPv6, put the address in brackets here, and listen on "[::]:4710".
    advertise = "http://${POD_IP}:4710"
    store = "${file:secrets/store}"
    data_dir = "/var/lib/forebay"

    [tokens.operator]
    secret = "${file:secrets/operator-token}"
    admin = true

    [tokens.prometheus]
    secret = "${file:secrets/prometheus-token}"
    monitor = true
---
apiVersion: v1
kind: Service
metadata:
  name: forebay
spec:
  selector:
    app.kubernetes.io/name: forebay
  ports:
    - name: http
      port: 4710
---
# Lists the pods for Prometheus, which scrapes each.
apiVersion: v1
kind: Service
metadata:
  name: forebay-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: forebay
  ports:
    - name: http
      port: 4710
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: forebay
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: forebay
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: forebay
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  # A new server is handed its share of the subscriptions after 12 s.
  minReadySeconds: 15
  selector:
    matchLabels:
      app.kubernetes.io/name: forebay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: forebay
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The wait before the stop, shutdown_grace, and time to store the last outcomes.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: forebay
      securityContext:
        runAsNonRoot: true
        runAsUser: 4710
        runAsGroup: 4710
        fsGroup: 4710
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: forebay
          # Build it from deploy/docker/Dockerfile, and push it to your own registry.
          image: registry.example.com/forebay:0.1.0
          args: [serve, --config, /etc/forebay/forebay.toml, --log-format, json]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            # For commands that are run in the pod.
            - { name: FOREBAY_TOKEN_FILE, value: /etc/forebay/secrets/operator-token }
          ports:
            - name: http
              containerPort: 4710
          # So that the Service has stopped sending requests here by the time that the port closes.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          startupProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            # Above max_memory, 512MiB by default, since the sockets and the brokers' clients count here too.
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/forebay, readOnly: true }
            - { name: data, mountPath: /var/lib/forebay }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap:
                  name: forebay
              - secret:
                  name: forebay
                  items:
                    - { key: store, path: secrets/store }
                    - { key: operator-token, path: secrets/operator-token }
                    - { key: prometheus-token, path: secrets/prometheus-token }
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
