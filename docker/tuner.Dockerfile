# The tuner for NVIDIA GPUs. torch's wheels bring the CUDA libraries; the driver is the host's.
# From the repository's root: docker build -f docker/tuner.Dockerfile -t moetune-tuner .
FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY moetune moetune
RUN python -m venv /opt/moetune \
    && /opt/moetune/bin/pip install --no-cache-dir --constraint requirements.lock ".[gpu,postgres]"

FROM python:3.11-slim-bookworm
# Triton compiles its launchers with a C compiler. Debian keeps only each package's latest version.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home moetune && install -d -o moetune -g moetune /data
COPY --from=build /opt/moetune /opt/moetune
ENV PATH=/opt/moetune/bin:$PATH MOETUNE_DB=/data/moetune.db TRITON_CACHE_DIR=/data/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
USER 10001
VOLUME /data
ENTRYPOINT ["moetune"]
CMD ["--help"]
