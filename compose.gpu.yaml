# Written by `fedcip compose write`. It gives the clients the CUDA image and the host's GPUs:
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build

x-gpu: &gpu
  build:
    target: client-cuda
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  client-00: *gpu
  client-01: *gpu
  client-02: *gpu
  client-03: *gpu
  client-04: *gpu
