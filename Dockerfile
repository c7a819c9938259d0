# SageMaker's container contract: `serve`, port 8080, the model in /opt/ml/model.
#   docker build -t safeserve:slim --target slim .
#   docker build -t safeserve:slim-arm64 --target slim --platform linux/arm64 .
#   docker build -t safeserve:cu130 .
#   docker build -t safeserve:cpu --build-arg DEVICE=cpu .
#   docker build -t safeserve:builtin --build-arg DEVICE=cpu --build-arg SERVER=builtin .
ARG BASE=debian:12-slim
ARG DEVICE=cuda

# Debian keeps only the newest version of each package, so a pin would break the build with its next security update.
# hadolint global ignore=DL3008

# One wheel suits every CPU, so it is never built under emulation.
FROM --platform=$BUILDPLATFORM ${BASE} AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-pip && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml hatch_build.py config.properties README.md LICENSE ./
COPY handler handler
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

# The plain install, with JSON schemas: no torch, compiler or Java. It serves the native families on a CPU.
FROM ${BASE} AS slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3-venv tini \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv \
 && useradd --create-home --uid 1000 safeserve \
 && mkdir -p /opt/ml/model
ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8 NVIDIA_VISIBLE_DEVICES=void
ARG EXTRAS=json
COPY --from=wheel /wheel /tmp/source
COPY requirements.txt /tmp/source
# As constraints, the tested versions hold for the packages that are installed, and bring no others.
# Bytecode makes a start quick. transformers' models cannot be imported without torch, so they get none.
RUN sed -i '/^ray\[/d' /tmp/source/requirements.txt \
 && pip install --no-cache-dir --no-compile -c /tmp/source/requirements.txt "$(echo /tmp/source/*.whl)[$EXTRAS]" \
 && pip uninstall -y setuptools \
 && python -m compileall -q -x '/tests/|/transformers/models/(?!auto/)\w+/(?!configuration|tokenization|__init__)' /opt/venv \
 && rm -rf /tmp/source
COPY scripts/container /usr/local/bin/container
WORKDIR /home/safeserve
ENV HOME=/home/safeserve
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true com.amazonaws.sagemaker.capabilities.multi-models=true
EXPOSE 8080
ENTRYPOINT ["tini", "--", "container"]
CMD ["serve"]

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
# Triton and inductor compile C and C++ against Python's headers at run time. Java links a manual page as it installs,
# and a slim base may have no folder for that.
RUN case "$SERVER" in \
      torchserve) java=openjdk-17-jre-headless ;; \
      builtin) java= ;; \
      *) echo "SERVER must be torchserve or builtin" >&2; exit 1 ;; \
    esac \
 && mkdir -p /usr/share/man/man1 \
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
COPY --from=wheel /wheel .
RUN pip install --no-cache-dir --no-deps ./*.whl && rm -rf /tmp/source/*
COPY scripts/container /usr/local/bin/container

# SageMaker expects root. The entry point gives that up wherever user 1000 can read the model.
WORKDIR /home/safeserve
ENV HOME=/home/safeserve
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true com.amazonaws.sagemaker.capabilities.multi-models=true
EXPOSE 8080
# tini reaps the compilers that a stopped build leaves behind. After `--`, it hands `serve` on, and does not run it.
ENTRYPOINT ["tini", "--", "container"]
CMD ["serve"]
