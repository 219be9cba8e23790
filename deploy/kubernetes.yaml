# Three nodes. Push the image to your registry and name it below, then:
#
#   kubectl create secret generic limitkv \
#     --from-literal=password=$(openssl rand -hex 16) --from-literal=cluster-secret=$(openssl rand -hex 32)
#   kubectl apply -f deploy/kubernetes.yaml
#
# Clients of any mode connect to limitkv:6379. Changing replicas does not change the
# membership: see docs/operations.md.
#
# To update, apply the changed file and then replace the pods. Applying alone restarts no pod:
#
#   kubectl apply -f deploy/kubernetes.yaml && deploy/kubernetes-update.sh limitkv
#
# If the StatefulSet was created with the RollingUpdate strategy, first run this. It restarts no pod:
#
#   kubectl patch statefulset limitkv -p '{"spec":{"updateStrategy":{"type":"OnDelete","rollingUpdate":null}}}'
#
# Another shard is a copy of these objects under another name, with the same image and Secret.
# Apply it in the same way whenever you change this file:
#
#   sed '/# shared$/!s/limitkv/limitkv-b/g' deploy/kubernetes.yaml | kubectl apply -f -
#
# When its pods are ready, add it once, with your namespace in place of "default":
#
#   redis-cli -h limitkv --askpass RL.SHARD ADD b limitkv-b-0.limitkv-b-nodes.default.svc:7001
#
# Clients need no change. Each shard has its own disruption budget: update this one with
# deploy/kubernetes-update.sh limitkv-b. Give each its own Prometheus job. Before you delete one,
# send RL.SHARD REMOVE b, and wait for a minute after RL.SHARD STATUS no longer lists it.
apiVersion: v1
kind: Service
metadata:
  name: limitkv
  labels: {app.kubernetes.io/name: limitkv}
spec:
  selector: {app.kubernetes.io/name: limitkv}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: v1
kind: Service
metadata:
  name: limitkv-nodes
  labels: {app.kubernetes.io/name: limitkv}
spec:
  clusterIP: None
  # A pod is ready only once it has reached its peers, so their names must resolve before that.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: limitkv}
  ports:
    - {name: raft, port: 7001}
    - {name: http, port: 9121}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: limitkv
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: limitkv}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: limitkv
spec:
  serviceName: limitkv-nodes
  replicas: 3
  # No pod is ready without a quorum, so OrderedReady would deadlock on the first start and on a
  # full restart.
  podManagementPolicy: Parallel
  # RollingUpdate ignores the disruption budget, and with Parallel it can delete a pod while another
  # is down. deploy/kubernetes-update.sh evicts the pods instead, which the budget applies to.
  updateStrategy:
    type: OnDelete
    rollingUpdate: null
  selector:
    matchLabels: {app.kubernetes.io/name: limitkv}
  template:
    metadata:
      labels: {app.kubernetes.io/name: limitkv}
    spec:
      # Service links would add LIMITKV_* variables, which is where the server reads its flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: limitkv}
      containers:
        - name: limitkv # shared
          image: limitkv # shared
          imagePullPolicy: IfNotPresent
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: LIMITKV_NODE_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # Clients are told these host names too.
            - name: LIMITKV_PEERS
              value: >-
                limitkv-0=limitkv-0.limitkv-nodes.$(NAMESPACE).svc:7001,
                limitkv-1=limitkv-1.limitkv-nodes.$(NAMESPACE).svc:7001,
                limitkv-2=limitkv-2.limitkv-nodes.$(NAMESPACE).svc:7001
            - {name: LIMITKV_RAFT_ADDR, value: ":7001"}
            - {name: LIMITKV_HTTP_ADDR, value: ":9121"}
            - {name: LIMITKV_LOG_FORMAT, value: json}
            # Files follow changes to the Secret, so both can be rotated without a restart.
            - {name: LIMITKV_PASSWORD_FILE, value: /secrets/password}
            - {name: LIMITKV_CLUSTER_SECRET_FILE, value: /secrets/cluster-secret}
          ports:
            - {name: redis, containerPort: 6379}
            - {name: raft, containerPort: 7001}
            - {name: http, containerPort: 9121}
          # The HTTP port opens once the stored state has been loaded.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          # --max-memory is 75% of the limit.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: limitkv, defaultMode: 0440} # shared
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
