# Put the image where your cluster can pull it, and name it below. Then:
#   kubectl create secret generic apex --from-literal=password=$(openssl rand -hex 16)
#   kubectl apply -f docker/kubernetes.yaml
#   kubectl scale deployment apex-actor --replicas 32
#
# Keep the limits. apex sizes its threads and its memory by them, and without any, by the whole node.

apiVersion: v1
kind: Service
metadata: {name: apex-redis}
spec:
  selector: {app: apex-redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: apex-redis}
spec:
  serviceName: apex-redis
  selector: {matchLabels: {app: apex-redis}}
  template:
    metadata: {labels: {app: apex-redis}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      terminationGracePeriodSeconds: 120
      containers:
        - name: redis
          image: apex:cpu
          args: [apex, server, --bind=0.0.0.0, --password-file=/run/secrets/apex/password, --dir=/data, --max-memory=2gb]
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: apex, key: password}}}
            - {name: APEX_REDIS_URL, value: "redis://:$(PASSWORD)@127.0.0.1:6379"}
          readinessProbe: {exec: {command: [apex, runs]}, timeoutSeconds: 10}
          # A save forks the server, and may then take as much memory again.
          resources: {requests: {cpu: 1, memory: 4Gi}, limits: {cpu: 2, memory: 4Gi}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: password, mountPath: /run/secrets/apex, readOnly: true}
      volumes: [{name: password, secret: {secretName: apex}}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: apex-runs}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
# For a GPU, use apex:cuda, and add `nvidia.com/gpu: 1` to the limits.
apiVersion: batch/v1
kind: Job
metadata: {name: apex-learner}
spec:
  backoffLimit: 100
  podFailurePolicy:
    rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}]  # Bad settings stay bad.
  template:
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: learner
          image: apex:cpu
          args: [apex, learner, --env=CartPole-v1, --out=/data/default]
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: apex, key: password}}}
            - {name: APEX_REDIS_URL, value: "redis://:$(PASSWORD)@apex-redis:6379"}
          resources: {limits: {cpu: 2, memory: 4Gi}}
          volumeMounts: [{name: runs, mountPath: /data}]
      volumes: [{name: runs, persistentVolumeClaim: {claimName: apex-runs}}]
---
# When a run ends, its actors exit. They are started again, and wait for the next run.
apiVersion: apps/v1
kind: Deployment
metadata: {name: apex-actor}
spec:
  replicas: 2
  selector: {matchLabels: {app: apex-actor}}
  template:
    metadata: {labels: {app: apex-actor}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: actor
          image: apex:cpu
          args: [apex, actor]
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: apex, key: password}}}
            - {name: APEX_REDIS_URL, value: "redis://:$(PASSWORD)@apex-redis:6379"}
          resources: {requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 1, memory: 2Gi}}
