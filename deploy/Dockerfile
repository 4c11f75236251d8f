# From the checkout's root:
#   docker build -f deploy/Dockerfile -t baton:cpu .
#   docker build -f deploy/Dockerfile -t baton:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.12-slim-bookworm AS base
# The chart's etcd members run this image too. On arm64, Debian's etcd exits unless the variable is set.
RUN apt-get update && apt-get install --yes --no-install-recommends etcd-server && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/baton/bin:$PATH PYTHONUNBUFFERED=1 ETCD_UNSUPPORTED_ARCH=arm64

FROM base AS cpu
ENV TORCH_VERSION=2.13.0 TORCH_BACKEND=cpu

# torch's wheels bring CUDA's libraries, and the container runtime brings the driver. Triton needs a C compiler.
FROM base AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV TORCH_VERSION=2.11.0 TORCH_BACKEND=cu130 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE} AS build
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 VIRTUAL_ENV=/opt/baton
RUN pip install --no-cache-dir uv && python -m venv /opt/baton \
    && uv pip install --torch-backend "$TORCH_BACKEND" "torch==$TORCH_VERSION"
# Copied whole, since src/baton holds links to the folders beside src.
COPY . /source
ARG EXTRAS=all
RUN uv pip install --torch-backend "$TORCH_BACKEND" "torch==$TORCH_VERSION" "/source[$EXTRAS]"

FROM ${DEVICE}
COPY --from=build /opt/baton /opt/baton
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp baton && install -d -o baton -g baton /cache
# Only /tmp and /cache are written to.
ENV HOME=/tmp XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba TRITON_CACHE_DIR=/cache/triton
USER 10001:10001
EXPOSE 8000 50051
ENTRYPOINT ["baton"]
CMD ["--help"]
