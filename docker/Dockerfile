FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv==0.14.0
ENV UV_PROJECT_ENVIRONMENT=/opt/dppserve UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-default-groups --all-extras --no-install-project
COPY README.md ./
COPY core core
COPY service service
COPY client client
RUN uv sync --frozen --no-default-groups --all-extras --no-editable

FROM python:3.11-slim
# Any user id can run this, with a read-only root: it writes only to /data.
RUN useradd --uid 10001 dppserve && install -d -m 1777 -o dppserve -g dppserve /data
COPY --from=build /opt/dppserve /opt/dppserve
ENV PATH=/opt/dppserve/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/dppserve \
    HF_HUB_CACHE=/var/cache/models \
    DPPSERVE_HOST=0.0.0.0 \
    DPPSERVE_DATA_DIR=/data
# This code is for the builder's model of processor. On another, the first start compiles into XDG_CACHE_HOME.
RUN dppserve warm
RUN python -c "import dppserve; dppserve.TextModel().embed(['a'])" && chmod -R a+rX /var/cache/models
ENV XDG_CACHE_HOME=/data/cache-home
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-c", "import http.client; from dppserve_service.base.settings import Settings; c = http.client.HTTPConnection('127.0.0.1', Settings().port); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["dppserve", "serve"]
