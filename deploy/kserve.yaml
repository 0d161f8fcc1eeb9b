apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: tuned
  annotations:
    prometheus.kserve.io/port: "8082"
    prometheus.kserve.io/path: /metrics
spec:
  predictor:
    minReplicas: 2
    containers:
      - name: kserve-container
        image: servetune  # built from deploy/Dockerfile; put its full name here
        ports:
          - containerPort: 8080
            protocol: TCP
        env:
          - name: SERVETUNE_HOME
            value: s3://my-bucket/servetune
          - name: OMP_NUM_THREADS
            value: "1"
          - name: TS_SERVICE_ENVELOPE
            value: kservev2
          # Each replica would make keys of its own. Authenticate at the gateway instead.
          - name: TS_DISABLE_TOKEN_AUTHORIZATION
            value: "true"
        envFrom:
          - secretRef:
              name: servetune-bucket  # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
        readinessProbe:
          httpGet:
            path: /ping
            port: 8080
        resources:  # with room for a build beside the worker
          requests:
            cpu: "2"
            memory: 6Gi
          limits:
            memory: 6Gi
