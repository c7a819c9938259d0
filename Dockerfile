# SageMaker's container contract: `serve`, port 8080, the model in /opt/ml/model.
#   docker build -t safeserve:cu130 .
#   docker build -t safeserve:cpu --build-arg DEVICE=cpu .
#   docker build -t safeserve:builtin --build-arg DEVICE=cpu --build-arg SERVER=builtin .
ARG BASE=debian:12-slim
ARG DEVICE=cuda

# On a node with NVIDIA's runtime, a CPU build of torch must not be shown a GPU.
FROM ${BASE} AS for-cpu
ENV NVIDIA_VISIBLE_DEVICES=void

# Some clusters only mount the driver's libraries, at this path.
FROM ${BASE} AS for-cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# hadolint ignore=DL3006
FROM for-${DEVICE}

# With builtin, the image has no Java, and its entry point then starts the built-in server.
ARG SERVER=torchserve
# Triton and inductor compile C and C++ against Python's headers at run time. Debian keeps only the newest version of
# each package, so a pin would break the build with its next security update.
# hadolint ignore=DL3008
RUN case "$SERVER" in \
      torchserve) java=openjdk-17-jre-headless ;; \
      builtin) java= ;; \
      *) echo "SERVER must be torchserve or builtin" >&2; exit 1 ;; \
    esac \
 && apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates g++ ${java:+"$java"} python3-dev python3-venv tini \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv \
 && useradd --create-home --uid 1000 safeserve \
 && mkdir -p /opt/ml/model
ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8

# torch's default wheel brings CUDA 13.0 with it, and needs driver 580 on the host.
ARG DEVICE
ARG CPU_WHEELS=https://download.pytorch.org/whl/cpu
WORKDIR /tmp/source
COPY requirements.txt .
# Training and Ray's clusters are elsewhere, so their packages are left out.
RUN if [ "$DEVICE" = cpu ]; then export PIP_EXTRA_INDEX_URL="$CPU_WHEELS"; sed -i '/^triton/d' requirements.txt; fi \
 && sed -i -E '/^(setfit=|sagemaker-inference=|ray\[)/d' requirements.txt \
 && pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY handler handler
RUN pip install --no-cache-dir --no-deps . && rm -rf /tmp/source/*
COPY scripts/container /usr/local/bin/container

# SageMaker expects root. The entry point gives that up wherever user 1000 can read the model.
WORKDIR /home/safeserve
ENV HOME=/home/safeserve
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true com.amazonaws.sagemaker.capabilities.multi-models=true
EXPOSE 8080
# tini reaps the compilers that a stopped build leaves behind. After `--`, it hands `serve` on, and does not run it.
ENTRYPOINT ["tini", "--", "container"]
CMD ["serve"]
