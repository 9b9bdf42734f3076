# For GPUs: docker build --build-arg BASE=vllm/vllm-openai:v0.36.0 -t kvmesh-vllm .
ARG BASE=python:3.12-slim-bookworm
FROM $BASE

# Redis is for `kvmesh demo` and `kvmesh serve` in one container, and wget for health checks.
RUN apt-get update \
 && apt-get install -y --no-install-recommends redis-server wget \
 && rm -rf /var/lib/apt/lists/*

COPY . /opt/kvmesh
RUN sh /opt/kvmesh/scripts/install-in-image.sh \
 && useradd --non-unique --uid 10001 --create-home --home-dir /var/lib/kvmesh kvmesh \
 && install -d -o kvmesh /var/cache/huggingface

USER 10001
WORKDIR /var/lib/kvmesh
ENV HOME=/var/lib/kvmesh HF_HOME=/var/cache/huggingface
EXPOSE 8000
ENTRYPOINT []
CMD ["kvmesh", "--help"]
