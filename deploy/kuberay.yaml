# Kubernetes with the KubeRay operator, 1.5.1 or later. Push the image of deploy/Dockerfile, name it
# and a storage class below, and then:
#
#   kubectl create secret generic kvrelay-api-key --from-file=api-key=$HOME/.kvrelay-api-key
#   kubectl create secret generic kvrelay-hf-token --from-literal=token=$HF_TOKEN  # if it is gated
#   kubectl apply -f deploy/kuberay.yaml
#
# Nodes need NVIDIA driver 580 or later.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kvrelay
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  authOptions: { mode: token }
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        terminationGracePeriodSeconds: 45
        securityContext: &owner { fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch } # the image's user
        containers:
          - name: router
            image: &image kvrelay:FILL-IN
            command: &shell [tini, --, bash, -c]
            args:
              - |
                export KVRELAY_API_KEY=$(cat /keys/api-key)
                : "${KVRELAY_API_KEY:?}"
                eval "$KUBERAY_GEN_RAY_START_CMD" &
                until ray health-check 2>/dev/null; do sleep 1; done
                exec kvrelay serve Qwen/Qwen3-8B --device cuda --prefill 1 --decode 1 --address auto --host 0.0.0.0
            env: &env
              - name: HF_TOKEN
                valueFrom: { secretKeyRef: { name: kvrelay-hf-token, key: token, optional: true } }
            # KubeRay's own probes ask only Ray. Workers can join a head that is not ready, as long
            # as KubeRay's head service is headless, which is its default.
            readinessProbe:
              httpGet: { path: /health, port: 8000 }
              periodSeconds: 5
              timeoutSeconds: 5
            resources:
              limits: { cpu: 4, memory: 16Gi }
            volumeMounts:
              - { name: keys, mountPath: /keys, readOnly: true }
              - &cache { name: models, mountPath: /home/kvrelay/.cache/huggingface }
        volumes:
          - { name: keys, secret: { secretName: kvrelay-api-key } }
          - &models { name: models, persistentVolumeClaim: { claimName: kvrelay-models } }
  workerGroupSpecs:
    - groupName: gpus
      replicas: 0 # Ray starts as many as the workers need
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: *owner
          volumes: [*models]
          containers:
            - name: workers
              image: *image
              command: *shell
              args: ['eval "exec $KUBERAY_GEN_RAY_START_CMD"']
              env: *env
              volumeMounts: [*cache]
              resources:
                # A worker's ranks share a pod, so it needs as many GPUs as --prefill-tp or --decode-tp.
                # Workers in one pod write GPU to GPU. For RDMA between pods, add your device
                # plug-in's resource here, and the capability IPC_LOCK.
                limits: { cpu: 16, memory: 96Gi, nvidia.com/gpu: 2 }
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay
spec:
  selector: { ray.io/cluster: kvrelay, ray.io/node-type: head }
  ports:
    - { name: http, port: 8000 }
    - { name: grpc, port: 50051 }
---
# NIXL's listeners take writes from anyone who reaches them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvrelay
spec:
  podSelector: &ours { matchLabels: { ray.io/cluster: kvrelay } }
  ingress:
    - from: [{ podSelector: *ours }]
    - ports: [{ port: 8000 }, { port: 50051 }]
---
# All pods share one model cache, so a new pod downloads nothing.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvrelay-models
spec:
  storageClassName: FILL-IN # one that many nodes can mount, such as Filestore's or EFS's
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 300Gi } }
