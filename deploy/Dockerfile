# In the repository's root: docker build --file deploy/Dockerfile --tag greenroom .
# docs/operations.md has the arguments for a GPU.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim-bookworm AS build
ARG TORCH=2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=audio,images,tracing,video
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/greenroom \
    && /opt/greenroom/bin/pip install --no-cache-dir --index-url "${TORCH_INDEX}" "torch==${TORCH}"
COPY . /src
RUN /opt/greenroom/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

FROM python:${PYTHON}-slim-bookworm
# Triton compiles its launchers as it runs, so a GPU needs "gcc libc6-dev" here.
ARG PACKAGES=
# hadolint ignore=DL3008,SC2086
RUN if [ -n "${PACKAGES}" ]; then \
        apt-get update && apt-get install --yes --no-install-recommends ${PACKAGES} && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --no-log-init --uid 10001 --user-group --home-dir /cache --create-home greenroom
COPY --from=build /opt/greenroom /opt/greenroom
ENV PATH=/opt/greenroom/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface
USER 10001:10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s --retries=12 \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/livez'); assert c.getresponse().status == 200"]
# The supervisor reaps orphans and handles SIGTERM, so it needs no init in front of it.
ENTRYPOINT ["greenroom", "serve", "--host", "0.0.0.0"]
