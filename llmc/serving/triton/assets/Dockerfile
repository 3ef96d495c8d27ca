# Triton Inference Server with llmc, for this model repository. llmc's own tests have never built this image.
#
# In this folder, with LLMC set to llmc's checkout (the `llmc` on PyPI is another project):
#   docker build --build-context llmc="$LLMC" -t llmc-triton .
#   docker run --rm --gpus all --shm-size 2g -p 127.0.0.1:8000-8002:8000-8002 -v "$PWD":/models:ro llmc-triton

ARG IMAGE=nvcr.io/nvidia/tritonserver:25.12-py3
FROM ${IMAGE}

# llmc's extras for this repository's engines, and the versions that they need.
ARG EXTRAS=
ARG PINS=

COPY --from=llmc pyproject.toml README.md /tmp/llmc/
COPY --from=llmc llmc /tmp/llmc/llmc
# The Python backend was compiled against the image's numpy, so that version stays too.
RUN numpy=$(python3 -c "import numpy; print(numpy.__version__)") \
    && echo "numpy==$numpy,${PINS}" | tr , '\n' > /tmp/llmc/pins \
    && python3 -m pip install --no-cache-dir --constraint /tmp/llmc/pins "/tmp/llmc[${EXTRAS}]" \
    && rm -rf /tmp/llmc

# Triton may copy an HTTP body onto its stack, and die of one over 4 MB at the usual limit.
CMD ["sh", "-c", "ulimit -s 524288; exec tritonserver --model-repository=/models"]
