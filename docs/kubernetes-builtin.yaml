# The built-in server over a model store. Set the image, and put the models on the volume that the claim `models` names.
# Pods on several nodes share it, so its access mode must be ReadOnlyMany or ReadWriteMany, and user 1000 must be able to
# read it. Make the key with: kubectl create secret generic safeserve --from-literal=key=$(openssl rand -hex 24)
apiVersion: v1
kind: ConfigMap
metadata:
  name: safeserve
data:
  serve.yaml: |
    version: 1
    model_store: /models
    memory_limit: 3GiB
    log_format: json
    access_log: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: safeserve
spec:
  selector:
    matchLabels: {app: safeserve}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: safeserve}
    spec:
      # The drain takes 25 s at most, after the pause below.
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: safeserve
          image: safeserve:builtin
          args: [serve, --config, /etc/safeserve/serve.yaml]
          env:
            - name: SAFESERVE_API_KEY
              valueFrom: {secretKeyRef: {name: safeserve, key: key}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}  # For GPUs, add nvidia.com/gpu here, and `device: cuda` above.
          # The port opens once a model has answered.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 250
          readinessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # The ping also fails while the store is empty or broken, which a restart would not mend.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 10
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: config, mountPath: /etc/safeserve, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: copies, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: safeserve}}
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: copies, emptyDir: {}}  # a disk, with room for a copy of each model
---
apiVersion: v1
kind: Service
metadata:
  name: safeserve
  labels: {app: safeserve}
spec:
  selector: {app: safeserve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: safeserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: safeserve}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: safeserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: safeserve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 180}  # A new pod's first loads are not traffic.
