# Build from the repository's root. For GPUs, add --build-arg DEVICE=cuda.
ARG DEVICE=cpu
# Any Debian image with this Python will do.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS runtime-cpu

FROM runtime-cpu AS runtime-cuda
# Triton compiles a small C launcher at run time. Debian drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# hadolint ignore=DL3006
FROM runtime-${DEVICE}
ARG DEVICE
# The default build of torch is for CUDA, and several GB larger than the one in this index.
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
ARG VENV=/opt/eigenstream
WORKDIR /usr/src/eigenstream
RUN python3 -m venv "$VENV" \
    && if [ "$DEVICE" = cpu ] && [ -n "$CPU_INDEX" ]; then export PIP_INDEX_URL="$CPU_INDEX"; fi \
    && "$VENV/bin/pip" install --no-cache-dir torch==2.16.0
# The other dependencies also come before the source, so that a change to it keeps their layer.
COPY pyproject.toml .
RUN python3 -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['models'], sep='\n')" >requirements.txt \
    && "$VENV/bin/pip" install --no-cache-dir -r requirements.txt
COPY . .
RUN "$VENV/bin/pip" install --no-cache-dir ".[models]"

RUN useradd --uid 10001 --create-home eigenstream \
    && install -d -o eigenstream -m 700 /var/lib/eigenstream /etc/eigenstream
ENV PATH=$VENV/bin:$PATH
USER 10001
WORKDIR /home/eigenstream
EXPOSE 7750 7751
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["sh", "-c", "eigenstream status --json --server \"${EIGENSTREAM_SERVER:-127.0.0.1:7750}\" >/dev/null"]
CMD ["eigenstream", "serve", "--listen", "0.0.0.0:7750", "--metrics", "0.0.0.0:7751", "--state", "/var/lib/eigenstream"]
