# docker compose -f compose.yaml -f compose.gpu.yaml up
x-gpu: &gpu
  image: eigenstream:cuda
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  token:
    image: eigenstream:cuda
    build:
      args:
        DEVICE: cuda
  server: *gpu
  server-1: *gpu
  worker: *gpu
