apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
    spec:
      # This must cover the app's preStop hook (at most 50s), the app's shutdown and the gateway's shutdown.
      terminationGracePeriodSeconds: 90
      # A Service named idemgw-admin would otherwise set variables that look like settings.
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}

      initContainers:
        - name: idemgw
          image: idemgw
          restartPolicy: Always # makes it a sidecar: started before the app, stopped after it
          env:
            - {name: IDEMGW_CONFIG, value: /etc/idemgw/idemgw.yaml}
            - {name: IDEMGW_STORE_FILE, value: /run/idemgw/secrets/store}
            - {name: IDEMGW_ADMIN_TOKEN_FILE, value: /run/idemgw/secrets/admin-token}
            - {name: IDEMGW_DRAIN_DIR, value: /run/idemgw/drain}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          # The app starts only after this probe passes, so none of the gateway's probes depends on the app.
          startupProbe:
            httpGet: {path: /healthz, port: 8081}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: 8081}
            periodSeconds: 2
            timeoutSeconds: 2
          # This allows a minute of failures, because a kill leaves the outcome of every running request unknown.
          livenessProbe:
            httpGet: {path: /healthz, port: 8081}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 128Mi, ephemeral-storage: 3Gi}
            limits: {memory: 768Mi} # room for `limits.buffered` and `limits.parsing`; a CPU limit would add latency
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: idemgw-config, mountPath: /etc/idemgw, readOnly: true}
            - {name: idemgw-secrets, mountPath: /run/idemgw/secrets, readOnly: true}
            - {name: idemgw-drain, mountPath: /run/idemgw/drain}
            - {name: idemgw-tmp, mountPath: /tmp}

      containers:
        - name: app
          image: app
          # Make your app listen on loopback, so that the gateway is the only way in. Its variables may have other names.
          env:
            - {name: HOST, value: 127.0.0.1}
            - {name: PORT, value: "3000"}
          # The kubelet cannot reach loopback, so it asks through the gateway.
          readinessProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 5
          lifecycle:
            # The app gets SIGTERM before the sidecar does. This hook delays that until the gateway has no call
            # running. The first sleep lets the pod leave the Service before new keys are refused.
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - |
                    sleep 5
                    touch /run/idemgw/drain/drain
                    left=45
                    while [ $left -gt 0 ] && [ -e /run/idemgw/drain/busy.0 ]; do
                      sleep 1
                      left=$((left - 1))
                    done
            # preStop also runs when only this container restarts, and the gateway must then take keys again.
            postStart:
              exec:
                command: [sh, -c, rm -f /run/idemgw/drain/drain]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: idemgw-drain, mountPath: /run/idemgw/drain}

      volumes:
        - name: idemgw-config
          configMap: {name: idemgw}
        - name: idemgw-secrets
          secret: {secretName: idemgw, defaultMode: 0440}
        - name: idemgw-drain
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: idemgw-tmp
          emptyDir: {sizeLimit: 3Gi} # large uploads; keep it above `workers` times `limits.spool`, or the pod is evicted
