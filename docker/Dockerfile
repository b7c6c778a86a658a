# One image for every role, Redis included. From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t apex:cpu .
#   docker build -f docker/Dockerfile --target cuda -t apex:cuda .

FROM python:3.12-slim-bookworm AS base
# Compiling the update needs a C++ compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ redis-server tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home apex \
    && install --directory --owner apex /data
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PYTHONUNBUFFERED=1
COPY constraints.txt /src/
# box2d has no wheel for Linux on Arm.
RUN if [ "$(uname -m)" = x86_64 ]; then echo atari,minatar,box2d; else echo atari,minatar; fi >/extras
WORKDIR /data
ENTRYPOINT ["tini", "--"]
CMD ["apex", "--help"]

# PyPI's torch brings the CUDA libraries with it, so the host needs only a driver.
FROM base AS cuda
RUN pip install torch
COPY . /src/
RUN pip install "/src[$(cat /extras)]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM base AS cpu
RUN pip install torch --index-url https://download.pytorch.org/whl/cpu
COPY . /src/
RUN pip install "/src[$(cat /extras)]"
USER 10001
