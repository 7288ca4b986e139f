# In .env beside this file, set HARNESS_PUBLIC_URL, POSTGRES_PASSWORD and REDIS_PASSWORD (letters and digits), and your
# model's key. Put the certificate in tls/. Then: docker compose up --build
x-harness: &harness
  build: { context: ../.., dockerfile: docs/deploy/Dockerfile }
  init: true
  restart: unless-stopped
  stop_grace_period: 15s
  env_file: .env
  environment:
    DATABASE_URL: postgres://harness:${POSTGRES_PASSWORD:?}@postgres/harness
    REDIS_URL: redis://:${REDIS_PASSWORD:?}@redis
    HARNESS_PUBLIC_URL: ${HARNESS_PUBLIC_URL:?}
  volumes: [home:/srv/harness, workspaces:/srv/workspaces]
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_started }

services:
  web1: &web
    <<: *harness
    command: harness serve --server uvicorn --web-only
  web2: *web
  worker:
    <<: *harness
    command: harness worker
    deploy: { replicas: 2 }
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment: { POSTGRES_USER: harness, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?}" }
    volumes: [database:/var/lib/postgresql/data]
    healthcheck: { test: pg_isready --host=127.0.0.1 --username=harness, interval: 2s, retries: 30 }
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?}"]
  proxy:
    image: nginx:stable
    restart: unless-stopped
    ports: ["443:443"]
    volumes: [./nginx.conf:/etc/nginx/nginx.conf:ro, ./tls:/etc/harness/tls:ro]
    depends_on: [web1, web2]

volumes: { home: {}, workspaces: {}, database: {} }
