# Push the image of deploy/Dockerfile, put its name below, and then:
#   kubectl create secret generic greenroom --from-literal=keys="sk-$(openssl rand -hex 24)"
#   kubectl apply --filename deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: greenroom
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  progressDeadlineSeconds: 3600  # A new pod downloads the model.
  selector:
    matchLabels: {app.kubernetes.io/name: greenroom}
  template:
    metadata:
      labels: {app.kubernetes.io/name: greenroom}
    spec:
      terminationGracePeriodSeconds: 140  # More than preStop and --shutdown-timeout together.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: greenroom
          image: registry.example.com/greenroom:0.1.0
          args:
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --api-key-file=/etc/greenroom/keys
            - --log-format=json
            - --shutdown-timeout=120
          ports:
            - {name: http, containerPort: 8000}
          # The threads follow the CPU limit, and the KV cache the memory limit. For a GPU, add nvidia.com/gpu: 1.
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {cpu: "4", memory: 6Gi}
          # It passes during a download too, so no startupProbe has to guess how long that takes.
          # Two minutes is far longer than the supervisor needs to replace a gateway that has hung.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 2
          lifecycle:
            preStop:  # After SIGTERM a new request gets a 503, so the Service must have dropped the pod by then.
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/greenroom, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: greenroom, defaultMode: 0440}
        - name: cache  # A persistent volume here would spare each new pod the download.
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: greenroom
  labels: {app.kubernetes.io/name: greenroom}
spec:
  selector: {app.kubernetes.io/name: greenroom}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: greenroom
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: greenroom}
