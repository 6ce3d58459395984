# docker build -f deploy/Dockerfile -t kvrelay .
# docker run --gpus all --shm-size 8g -p 8000:8000 -p 50051:50051 -e KVRELAY_API_KEY \
#   -v models:/home/kvrelay/.cache/huggingface kvrelay MODEL
#
# This base has the C compiler and headers that Triton needs at run time. torch brings CUDA.
FROM python:3.12-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers ibverbs-utils tini \
    && rm -rf /var/lib/apt/lists/*

# Or git+https://HOST/PATH@REVISION. KubeRay's probes need Ray's default extras.
ARG SOURCE=/src
RUN --mount=target=/src,rw pip install --no-cache-dir --constraint /src/constraints.txt "$SOURCE" 'ray[default]'

RUN useradd --create-home kvrelay
USER kvrelay
WORKDIR /home/kvrelay
RUN mkdir -p .cache/huggingface
ENV RAY_worker_niceness=0 RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 8000 50051
ENTRYPOINT ["tini", "--", "sh", "-c", ": ${KVRELAY_API_KEY:?}; exec kvrelay serve --host 0.0.0.0 \"$@\"", "sh"]
