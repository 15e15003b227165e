# Runs suite.toml in four shards. Set the image, and put the suite's files on a ReadWriteMany claim named gym-host-suite.
# The optional secret of the same name holds variables such as OPENAI_API_KEY. docs/suites.md has the commands.
apiVersion: batch/v1
kind: Job
metadata:
  name: gym-host-suite
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 3
  # A replacement must not start while the terminating pod still locks its shard's files.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # A preempted or evicted pod does not count toward backoffLimitPerIndex.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gym-host
          image: gym-host
          args: [suite, suite.toml, --output=runs, --shard=auto]
          workingDir: /suite
          env:
            # Must equal spec.completions, since Kubernetes gives a pod only its index.
            - {name: JOB_COMPLETION_COUNT, value: "4"}
          envFrom:
            - secretRef: {name: gym-host-suite, optional: true}
          volumeMounts:
            - {name: suite, mountPath: /suite}
          resources:
            requests: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: suite
          persistentVolumeClaim: {claimName: gym-host-suite}
---
# Merges the shards, plays any missing rollout and prints the report. Resume it when gym-host-suite has ended.
apiVersion: batch/v1
kind: Job
metadata:
  name: gym-host-suite-merge
spec:
  suspend: true
  backoffLimit: 1
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gym-host
          image: gym-host
          args: [suite, suite.toml, --output=runs]
          workingDir: /suite
          envFrom:
            - secretRef: {name: gym-host-suite, optional: true}
          volumeMounts:
            - {name: suite, mountPath: /suite}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: suite
          persistentVolumeClaim: {claimName: gym-host-suite}
