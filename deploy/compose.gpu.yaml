# On this machine's GPUs: docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  baton:
    image: baton:cuda
    build:
      args: {DEVICE: cuda}
    environment:
      BATON_MODEL: ${BATON_MODEL:-Qwen/Qwen3-8B}
      BATON_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
