# Required: an image built from docker/Dockerfile, such as registry.example.com/dppserve:1.
image: ""
imagePullSecrets: []

# Required: the name of a Secret whose keys become environment variables. It needs DPPSERVE_API_KEYS, and the bucket's
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY unless the service account gives access.
secret: ""
serviceAccountName: default

# Any setting of docs/operations.md, by its name there. store_url is required.
settings:
  store_url: ""
  drain_seconds: 10
  max_request_seconds: 300
  # These two are each replica's copies of datasets and of results. Keep their sum below diskSize.
  max_disk_bytes: 30000000000
  disk_cache_bytes: 10000000000

# Other environment variables, such as AWS_REGION or AWS_ENDPOINT_URL.
env: {}

replicas: 2
diskSize: 50Gi
# The memory budget and the cache follow the limit.
resources:
  requests: {cpu: "1", memory: 4Gi}
  limits: {memory: 4Gi}
