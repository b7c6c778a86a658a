# REDIS_PASSWORD=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up --scale actor=4

name: apex

x-role: &role
  image: apex:cpu
  pull_policy: never
  environment:
    APEX_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to letters and digits}@redis:6379
    APEX_RUN: ${APEX_RUN:-default}
  restart: on-failure
  depends_on:
    redis: {condition: service_healthy}

services:
  # It publishes no port, so only the other services reach it.
  redis:
    <<: *role
    # Only this service builds the image, since several that build one tag collide.
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [apex, server, --bind=0.0.0.0, --password-file=/run/secrets/password, --dir=/data]
    secrets: [password]
    volumes: [redis:/data]
    depends_on: {}
    restart: unless-stopped
    stop_grace_period: 2m
    healthcheck: {test: [CMD, apex, runs], interval: 5s, timeout: 10s, retries: 60}

  learner:
    <<: *role
    command: [apex, learner, "--env=${APEX_ENV:-CartPole-v1}", "--out=/data/${APEX_RUN:-default}"]
    volumes: [runs:/data]
    stop_grace_period: 1m

  actor:
    <<: *role
    command: [apex, actor]
    deploy: {replicas: 2}
    stop_grace_period: 15s

  monitor:
    <<: *role
    command: [apex, monitor, "--out=/data/${APEX_RUN:-default}-monitor"]
    volumes: [runs:/data]

secrets:
  password: {environment: REDIS_PASSWORD}

volumes:
  redis: {}
  runs: {}
