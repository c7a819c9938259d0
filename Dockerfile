# SageMaker's container contract: `serve`, port 8080, the model in /opt/ml/model.
#   docker build -t safeserve:cu130 .
#   docker build -t safeserve:cpu --build-arg DEVICE=cpu .
#   docker build -t safeserve:builtin --build-arg DEVICE=cpu --build-arg SERVER=builtin .
ARG BASE=debian:12-slim
FROM ${BASE}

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
ARG DEVICE=cuda
ARG CPU_WHEELS=https://download.pytorch.org/whl/cpu
WORKDIR /tmp/source
COPY requirements.txt .
# Training and the AWS commands happen elsewhere, so their packages are left out.
RUN case "$DEVICE" in \
      cuda) ;; \
      cpu) export PIP_EXTRA_INDEX_URL="$CPU_WHEELS"; sed -i '/^triton/d' requirements.txt ;; \
      *) echo "DEVICE must be cuda or cpu" >&2; exit 1 ;; \
    esac \
 && sed -i -E '/^(setfit|sagemaker-inference|boto3)==/d' requirements.txt \
 && pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY handler handler
RUN pip install --no-cache-dir --no-deps . && rm -rf /tmp/source/*
COPY scripts/container /usr/local/bin/container

USER 1000
WORKDIR /home/safeserve
ENV HOME=/home/safeserve NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true com.amazonaws.sagemaker.capabilities.multi-models=true
EXPOSE 8080
# tini reaps the compilers that a stopped build leaves behind.
ENTRYPOINT ["tini", "--", "container"]
CMD ["serve"]
