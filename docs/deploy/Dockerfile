# Build from the checkout: docker build --file docs/deploy/Dockerfile .
FROM python:3.11-slim-bookworm

# Add the toolchains that your runs need. `harness backup` needs a pg_dump as new as the server.
RUN apt-get update && apt-get install --yes --no-install-recommends git postgresql-client && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY harness_site /src/harness_site
COPY conversations /src/conversations
COPY runs /src/runs
COPY recipes /src/recipes
COPY mcp_gateway /src/mcp_gateway
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[cluster,uvicorn]' && rm -rf /src

RUN useradd --create-home harness && install -d -o harness /srv/harness /srv/workspaces
USER harness
ENV HARNESS_ADDR=0.0.0.0:8080 HARNESS_HOME=/srv/harness HARNESS_WORKSPACE=/srv/workspaces
EXPOSE 8080
CMD ["harness", "serve", "--server", "uvicorn"]
