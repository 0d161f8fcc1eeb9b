# TorchServe's own CPU image, with ServeTune. This file has not been built: see docs/deployment.md.
# Build it in the repository's root, with wrapped archives in model_store/:
#   docker build -f deploy/Dockerfile -t servetune .
FROM pytorch/torchserve:0.12.0-cpu

# The image's user, model-server, owns the virtual environment that is first on PATH.
WORKDIR /home/model-server
COPY --chown=model-server pyproject.toml README.md src/
COPY --chown=model-server plugin src/plugin
COPY --chown=model-server handlers src/handlers
# With these constraints pip fails rather than change the image's torch or numpy.
# The ready-made handlers need transformers. Put what your own handler imports in its place.
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN pip list --format=freeze | grep -E '^(torch|numpy)' > src/constraints.txt \
    && pip install --no-cache-dir --constraint src/constraints.txt \
        "servetune[openvino,s3]@file:///home/model-server/src" "transformers==4.57.*" \
    && rm -r src

ENV OPENVINO_TELEMETRY_OPTOUT=1
COPY --chown=model-server deploy/config.properties ./
COPY --chown=model-server model_store model-store
# The image's own entry point turns token authorization off, and outlives a server that has died.
ENTRYPOINT ["torchserve", "--start", "--foreground", "--ncs", "--ts-config", "config.properties"]
