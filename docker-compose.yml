# docker compose up
# DPPSERVE_DASK_SCHEDULER=tcp://dask-scheduler:8786 docker compose --profile dask up
# DPPSERVE_API_KEYS=your-key docker compose --profile replicas up proxy

x-dppserve: &dppserve
  build:
    context: .
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-dask: &dask
  <<: *dppserve
  profiles: [dask]
  healthcheck:
    disable: true

x-s3-account: &s3-account
  AWS_ACCESS_KEY_ID: dppserve
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:-for-this-network-only}

x-replica: &replica
  <<: *dppserve
  profiles: [replicas]
  # Left to itself, each replica would make a key of its own.
  command: [sh, -c, ': "$${DPPSERVE_API_KEYS:?must be set}" && exec dppserve serve']
  environment:
    <<: *s3-account
    AWS_ENDPOINT_URL: http://store:8333
    DPPSERVE_STORE_URL: s3://dppserve/data
    DPPSERVE_REDIS_URL: redis://redis:6379/0
    DPPSERVE_API_KEYS: ${DPPSERVE_API_KEYS:-}
    DPPSERVE_READ_ONLY_KEYS: ${DPPSERVE_READ_ONLY_KEYS:-}
    DPPSERVE_DRAIN_SECONDS: "2"
  depends_on:
    redis: {condition: service_started}
    store: {condition: service_healthy}
  stop_grace_period: 5m

services:
  dppserve:
    <<: *dppserve
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data"]
    environment:
      DPPSERVE_REDIS_URL: redis://redis:6379/0
      DPPSERVE_API_KEYS: ${DPPSERVE_API_KEYS:-}
      DPPSERVE_READ_ONLY_KEYS: ${DPPSERVE_READ_ONLY_KEYS:-}
      DPPSERVE_DASK_SCHEDULER: ${DPPSERVE_DASK_SCHEDULER:-}
    depends_on: [redis]
    # Requests in progress get max_request_seconds to finish.
    stop_grace_period: 5m

  redis:
    image: redis:7-alpine
    command: [redis-server, --save, "", --maxmemory, 1gb, --maxmemory-policy, allkeys-lru]
    restart: unless-stopped

  # Whoever reaches Dask's ports can run any code. Never publish them.
  dask-scheduler:
    <<: *dask
    command: [dask, scheduler, --host, dask-scheduler, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:8787"]

  dask-worker:
    <<: *dask
    command: [dask, worker, "tcp://dask-scheduler:8786", --nworkers, auto, --no-dashboard]
    volumes: ["data:/data"]
    depends_on: [dask-scheduler]

  replica-1: *replica
  replica-2: *replica

  proxy:
    image: nginx:1.28-alpine
    profiles: [replicas]
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./docker/nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    # nginx looks its replicas up once, so it restarts with them.
    depends_on:
      replica-1: {condition: service_healthy, restart: true}
      replica-2: {condition: service_healthy, restart: true}
    restart: unless-stopped

  # Only its S3 port asks for a key. Never publish its ports.
  store:
    image: chrislusf/seaweedfs:4.18
    profiles: [replicas]
    command: >-
      server -s3 -dir=/data -ip=store -ip.bind=0.0.0.0 -volume.max=0 -master.volumeSizeLimitMB=1024
      -master.peers=none -master.telemetry=false
    environment: *s3-account
    volumes: ["store:/data"]
    # It is healthy once it has the bucket, which this makes if need be.
    healthcheck:
      test: >-
        echo s3.bucket.list | weed shell -master store:9333 | grep -q 'dppserve.*size' ||
        { echo s3.bucket.create -name dppserve | weed shell -master store:9333; false; }
      interval: 10s
      start_period: 1m
    restart: unless-stopped

volumes:
  data:
  store:
