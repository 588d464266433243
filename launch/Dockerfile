# From the root of the checkout:
#   docker build --platform=linux/amd64 -f launch/Dockerfile --build-arg JAX=cuda13 -t IMAGE .
FROM python:3.12-slim
# tpu, cuda13, or cuda12 for a driver before 580 or a GPU before compute capability 7.5.
ARG JAX=tpu
COPY pyproject.toml setup.py README.md /source/
COPY robust_vit_jax /source/robust_vit_jax
COPY configs /source/configs
RUN pip install --no-cache-dir "/source[tfds]" "jax[${JAX}]"
# GKE mounts the GPU driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PYTHONUNBUFFERED=1
WORKDIR /work
ENTRYPOINT ["robust-vit"]
