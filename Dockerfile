ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends binutils
COPY pyproject.toml constraints.txt README.md container/trim.py /source/
COPY cytomine_cellularity /source/cytomine_cellularity
RUN python -m venv --without-pip /app \
    && python -m pip --python /app/bin/python install --no-cache-dir --no-compile \
        --constraint /source/constraints.txt /source \
    && /app/bin/python -B /source/trim.py
COPY run.py /app/run.py

FROM ${BASE_IMAGE}
# The base has no bytecode, and a read-only container could keep none.
RUN python -m compileall -qq -f --invalidation-mode unchecked-hash -x '/(tests?|site-packages|idlelib|lib2to3)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /app /app
USER 1000
# Singularity ignores WORKDIR, and brings in the host's variables, whose Python packages must not replace the image's.
ENTRYPOINT ["/usr/bin/env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "/app/bin/python", "-u", "/app/run.py"]
