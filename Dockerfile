ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# Singularity mounts the host's home, whose Python packages must not replace the image's.
ENV PYTHONNOUSERSITE=1 PYTHONUNBUFFERED=1

COPY pyproject.toml constraints.txt README.md /source/
COPY cytomine_cellularity /source/cytomine_cellularity
RUN python -m pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -r /source
COPY run.py /app/run.py

USER 1000
# An absolute path, since Singularity ignores WORKDIR.
ENTRYPOINT ["python", "/app/run.py"]
