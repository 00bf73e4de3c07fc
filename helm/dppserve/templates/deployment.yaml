{{- $settings := .Values.settings }}
{{- $_ := required "Set settings.store_url, such as s3://bucket/prefix." $settings.store_url }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dppserve
        app.kubernetes.io/instance: {{ .Release.Name }}
    spec:
      serviceAccountName: {{ .Values.serviceAccountName }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      terminationGracePeriodSeconds: {{ addf $settings.drain_seconds $settings.max_request_seconds 10 | int }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dppserve
          image: {{ required "Set image to one built from docker/Dockerfile." .Values.image | quote }}
          ports:
            - {name: http, containerPort: {{ $settings.port | default 8000 }}}
          envFrom:
            - secretRef:
                name: {{ required "Set secret to a Secret that holds DPPSERVE_API_KEYS." .Values.secret }}
          env:
            # Without this, each replica would make a key of its own. So a Secret that lacks it stops the pod.
            - name: DPPSERVE_API_KEYS
              valueFrom:
                secretKeyRef: {name: {{ .Values.secret }}, key: DPPSERVE_API_KEYS}
            {{- range $name, $value := $settings }}
            - name: DPPSERVE_{{ upper $name }}
              {{- /* Helm would print a large number as 3e+10. */}}
              value: {{ kindIs "float64" $value | ternary (toJson $value) (join "," $value) | quote }}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          emptyDir: {sizeLimit: {{ .Values.diskSize }}}
        - name: tmp
          emptyDir: {}
