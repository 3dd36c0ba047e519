# docker build -f deploy/device/Dockerfile --build-arg BASE=IMAGE -t salt-client .
# BASE is an NVIDIA PyTorch image for the device's JetPack. See docs/device.md.
ARG BASE
FROM ${BASE}

RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN /src/deploy/device/install /opt/salt && useradd --create-home --uid 10001 --groups video salt

ENV PATH=/opt/salt/bin:$PATH
USER 10001
WORKDIR /home/salt
ENTRYPOINT ["salt-client"]
