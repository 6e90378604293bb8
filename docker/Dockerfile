# Targets: proxy, server, client, client-cuda and tracer. Build from the repository's root:
#   docker build -f docker/Dockerfile --target server .
# PACKAGES names more for pip, between spaces. TORCH_CPU_INDEX and TORCH_CUDA_INDEX say where torch comes from.

ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS base
RUN groupadd --gid 10001 fedcip \
    && useradd --uid 10001 --gid fedcip --no-create-home --home-dir /tmp fedcip \
    && install --directory --owner fedcip --group fedcip --mode 700 /kit /handover /federation
ENV PATH=/opt/fedcip/bin:$PATH HOME=/tmp USER=fedcip PYTHONUNBUFFERED=1

# Each role's dependencies are a group in pyproject.toml. They come before the code, so their layers stay.
FROM base AS tools
ENV PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/fedcip && pip install "pip>=25.1"
WORKDIR /source
COPY pyproject.toml ./

FROM tools AS wheel
COPY . ./
RUN pip wheel --no-deps --wheel-dir /wheel . && pip install --no-deps --prefix /code /wheel/*.whl

FROM tools AS server-libraries
RUN pip install --group server

FROM server-libraries AS cpu-libraries
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_CPU_INDEX" --group torch && pip install --group client
ARG PACKAGES
RUN set -f && pip install --group client $PACKAGES

FROM server-libraries AS cuda-libraries
ARG TORCH_CUDA_INDEX
RUN pip install ${TORCH_CUDA_INDEX:+--index-url "$TORCH_CUDA_INDEX"} --group torch && pip install --group client
ARG PACKAGES
RUN set -f && pip install --group client $PACKAGES

FROM cpu-libraries AS tracer-libraries
RUN pip install --group tracer

FROM base AS proxy
RUN apt-get update && apt-get install --yes --no-install-recommends caddy && rm -rf /var/lib/apt/lists/*
USER 10001:10001
ENV FEDCIP_LISTEN=:9092
EXPOSE 9092
CMD ["caddy", "run", "--config", "/kit/caddy.json"]

# It has Caddy too, so that one container can be the whole server.
FROM proxy AS server
COPY --from=server-libraries /opt/fedcip /opt/fedcip
COPY --from=wheel /code /opt/fedcip
CMD ["fedcip", "server", "start", "/kit"]

FROM base AS client
COPY --from=cpu-libraries /opt/fedcip /opt/fedcip
COPY --from=wheel /code /opt/fedcip
USER 10001:10001
CMD ["fedcip", "client", "start", "/kit"]

# PyPI's torch brings its own CUDA libraries. The host gives the driver, and Triton needs a C compiler.
FROM base AS client-cuda
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-libraries /opt/fedcip /opt/fedcip
COPY --from=wheel /code /opt/fedcip
USER 10001:10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["fedcip", "client", "start", "/kit"]

FROM base AS tracer
COPY --from=tracer-libraries /opt/fedcip /opt/fedcip
COPY --from=wheel /code /opt/fedcip
USER 10001:10001
EXPOSE 8700
CMD ["fedcip", "tracer", "serve", "--federation", "/federation", "--host", "0.0.0.0", "--port", "8700"]
