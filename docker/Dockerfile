# Build from the repository's root. For GPUs, add --build-arg DEVICE=cuda.
ARG DEVICE=cpu

FROM python:3.14-slim-trixie AS build
ARG DEVICE
# The default build of torch is for CUDA, and several GB larger than the one in this index.
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
ARG VENV=/opt/eigenstream
WORKDIR /source
RUN python3 -m venv "$VENV" \
    && if [ "$DEVICE" = cpu ] && [ -n "$CPU_INDEX" ]; then export PIP_INDEX_URL="$CPU_INDEX"; fi \
    && "$VENV/bin/pip" install --no-cache-dir torch==2.16.0
COPY . .
RUN "$VENV/bin/pip" install --no-cache-dir ".[parquet]"

FROM python:3.14-slim-trixie AS runtime-cpu

FROM runtime-cpu AS runtime-cuda
# Triton compiles a small C launcher at run time. Debian drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# hadolint ignore=DL3006
FROM runtime-${DEVICE}
RUN useradd --uid 10001 --create-home eigenstream \
    && install -d -o eigenstream -m 700 /var/lib/eigenstream /etc/eigenstream
COPY --from=build /opt/eigenstream /opt/eigenstream
ENV PATH=/opt/eigenstream/bin:$PATH
USER 10001
WORKDIR /home/eigenstream
EXPOSE 7750 7751
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["sh", "-c", "eigenstream status --json --server \"${EIGENSTREAM_SERVER:-127.0.0.1:7750}\" >/dev/null"]
CMD ["eigenstream", "serve", "--listen", "0.0.0.0:7750", "--metrics", "0.0.0.0:7751", "--state", "/var/lib/eigenstream"]
