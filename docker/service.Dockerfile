# The lookup service and its dashboard. No torch, no GPU.
# From the repository's root: docker build -f docker/service.Dockerfile -t moetune-service .
FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY moetune moetune
RUN python -m venv /opt/moetune \
    && /opt/moetune/bin/pip install --no-cache-dir --constraint requirements.lock ".[postgres]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home moetune && install -d -o moetune -g moetune /data
COPY --from=build /opt/moetune /opt/moetune
ENV PATH=/opt/moetune/bin:$PATH MOETUNE_DB=/data/moetune.db PYTHONUNBUFFERED=1
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/healthz', trust_env=False).raise_for_status()"]
ENTRYPOINT ["moetune"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
