# From the repository's root: docker build -f infra/Dockerfile -t taxastream:0.1.0 .
# One image for CPUs and GPUs: torch's wheels bring the CUDA libraries, and the host brings the driver.
FROM python:3.14-slim-trixie

# KubeRay's probes call wget, and Triton needs a C compiler for torch.compile.
# Debian withdraws a version once it is patched, so pins here would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# Into the system's Python, because KubeRay may start Ray from a login shell, which resets PATH.
# Ray starts many processes, and each starts three times faster from compiled bytecode.
ENV UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
# The dependencies are gigabytes, so they get a layer that stays cached when the code changes.
COPY pyproject.toml constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt uv \
    && uv pip install --constraint constraints.txt --requirements pyproject.toml
COPY . .
RUN uv pip install --constraint constraints.txt .

# Ray queries the metadata services of three clouds unless this file is in its home directory.
RUN useradd --create-home --uid 1000 --user-group taxastream \
    && echo '{}' > /home/taxastream/ray_bootstrap_config.yaml \
    && install --directory --owner 1000 --group 1000 /workspace

# `ray start` posts one report even when reports are off, so its address is a closed port here.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1 \
    HOME=/home/taxastream \
    TAXASTREAM_WORKSPACE=/workspace \
    HF_HOME=/workspace/cache/huggingface
# A number, so that Kubernetes can verify runAsNonRoot.
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["taxastream"]
CMD ["--help"]
