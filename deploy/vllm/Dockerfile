# Adds vLLM to the image of deploy/Dockerfile. Give `docker run` or KubeRay's serve command
# `--engine vllm`.
#
# docker build -f deploy/Dockerfile -t kvrelay .
# docker build -t kvrelay-vllm deploy/vllm
ARG BASE=kvrelay
FROM $BASE

RUN --mount=target=/src PIP_NO_CACHE_DIR=1 bash /src/install.sh
# This comes last, so that `python` and `ray` are still kvrelay's.
ENV PATH=$PATH:/home/kvrelay/vllm-venv/bin
