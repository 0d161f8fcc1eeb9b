# A CPU image. Build it in the repository's root, with wrapped archives in model_store/:
#   docker build -f deploy/Dockerfile -t servetune .
FROM python:3.12-slim-bookworm

# Debian keeps only the latest build of a package, so a pinned version would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml README.md ./
COPY plugin plugin
COPY handlers handlers
# The demo extra brings transformers. Add what your own handler imports.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0 \
    && pip install --no-cache-dir "servetune[demo,s3]@file:///src" \
    && useradd --create-home --uid 1000 serve

ENV OPENVINO_TELEMETRY_OPTOUT=1
USER 1000
WORKDIR /home/serve
COPY deploy/config.properties ./
COPY model_store model_store
EXPOSE 8080 8082
CMD ["torchserve", "--start", "--foreground", "--ncs", "--ts-config", "config.properties"]
