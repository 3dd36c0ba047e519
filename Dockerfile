FROM python:3.14-slim

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY common common
COPY salt_client salt_client
COPY salt_server salt_server
RUN pip install --no-cache-dir '.[encrypted]' && useradd --create-home --uid 10001 salt

USER 10001
WORKDIR /home/salt
RUN mkdir handover
CMD ["salt-server", "serve"]
