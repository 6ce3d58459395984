# Kubernetes with the KubeRay operator, 1.5.1 or later. Push the image of deploy/Dockerfile, name it
# below, and then:
#
#   kubectl create secret generic kvrelay-api-key --from-file=api-key=$HOME/.kvrelay-api-key
#   kubectl apply -f deploy/kuberay.yaml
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
            resources:
              limits: { cpu: 4, memory: 16Gi }
            volumeMounts: [{ name: keys, mountPath: /keys, readOnly: true }]
        volumes: [{ name: keys, secret: { secretName: kvrelay-api-key } }]
  workerGroupSpecs:
    - groupName: gpus
      replicas: 0 # Ray starts as many as the workers need
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: workers
              image: *image
              command: *shell
              args: ['eval "exec $KUBERAY_GEN_RAY_START_CMD"']
              resources:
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
