# CUDA comes from torch's wheels and the driver from the host, so the base needs neither.
FROM debian:12.12-slim

# Triton builds its launcher at run time, with a C compiler and Python's headers. Inductor needs C++.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/gpu_nn2d

# torch is most of the image, so it has a layer of its own that outlasts changes to the source.
COPY constraints.txt .
RUN python3 -m venv /opt/venv && pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[cuda13,test]" && rm -rf build ./*.egg-info

# Open to all, so that `docker run --user` works too.
RUN useradd --uid 1000 --home-dir /cache gpu && mkdir --mode 1777 /cache /results
ENV HOME=/cache \
    USER=gpu \
    TRITON_CACHE_DIR=/cache/triton \
    CUPY_CACHE_DIR=/cache/cupy \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    HYPOTHESIS_STORAGE_DIRECTORY=/cache/hypothesis \
    PYTEST_ADDOPTS=--override-ini=cache_dir=/cache/pytest \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

CMD ["python", "-m", "gpu_nn2d", "--require-gpu"]
