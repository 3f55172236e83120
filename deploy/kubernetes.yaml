apiVersion: v1
kind: Namespace
metadata:
  name: bpfload
  labels:
    pod-security.kubernetes.io/enforce: privileged # hostPID and the capabilities need it
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: probes
  namespace: bpfload
data:
  # After a change: kubectl -n bpfload rollout restart daemonset/bpfload
  probes.sh: |
    exec bpfload probe -x /app/server 'http=handle%return' \
      --hist '$duration' --by '$namespace,$pod,$container' -a "$@"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpfload
  namespace: bpfload
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bpfload
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
      maxSurge: 0 # two on one node would count each hit twice
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bpfload
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9435"
    spec:
      hostPID: true # to see the node's processes, and through them their files
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
          effect: NoSchedule
      containers:
        - name: bpfload
          image: bpfload # where you have pushed what Containerfile builds
          command: [sh, /etc/bpfload/probes.sh, --metrics, "0.0.0.0:9435"]
          env:
            - name: BPFLOAD_NODE_ROOT # where the names of containers and pods are read
              value: /proc/1/root
            - name: XDG_CACHE_HOME
              value: /tmp/cache
          ports:
            - name: metrics
              containerPort: 9435
          readinessProbe:
            httpGet:
              path: /ready
              port: metrics
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
            limits:
              memory: 1Gi # reading a large program's debug info takes the most
          securityContext:
            runAsUser: 0 # Kubernetes gives no other user any capability
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, LEASE] # as in bpfload@.service
            # The usual profiles keep a container out of other processes' /proc/PID/root.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - {name: probes, mountPath: /etc/bpfload, readOnly: true}
            - {name: cgroups, mountPath: /node/cgroup, readOnly: true}
            - {name: tracing, mountPath: /sys/kernel/tracing, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: probes, configMap: {name: probes}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: tracing, hostPath: {path: /sys/kernel/tracing, type: Directory}}
        - {name: tmp, emptyDir: {}}
