# Set the image, and put the unpacked model on the volume that the claim `model` names. Pods on several nodes share it,
# so its access mode must be ReadOnlyMany or ReadWriteMany. User 1000 must be able to read it: chmod -R a+rX.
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
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8082"}
    spec:
      # The drain takes 25 s at most, after the pause below.
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: safeserve
          image: safeserve:cpu
          args: [serve, --metrics-port, "8082"]  # for a GPU, add --device=cuda, so that a missing one fails the start
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 8082}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}  # for a GPU, add nvidia.com/gpu: 1
          # The port opens only once the model has answered, and closes when it no longer can.
          startupProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 5
            failureThreshold: 250
          readinessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: model, mountPath: /opt/ml/model, readOnly: true}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: model, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: safeserve
spec:
  selector: {app: safeserve}
  ports:
    - {port: 80, targetPort: http}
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
    scaleUp: {stabilizationWindowSeconds: 180}  # A new pod's compile is not load.
