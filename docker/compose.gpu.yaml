# docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up

services:
  learner:
    image: apex:cuda
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
