# From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg PLUGINS=./plugins/example_counter -t gym-host .
FROM python:3.15-slim AS build
ARG PLUGINS=./plugins/example_counter
WORKDIR /source
COPY . .
RUN python -m venv /opt/gym-host && /opt/gym-host/bin/pip install --no-cache-dir . $PLUGINS

FROM python:3.15-slim
COPY --from=build /opt/gym-host /opt/gym-host
RUN useradd --create-home --uid 10001 gym
USER 10001
WORKDIR /home/gym
# On this address the host starts only with GYM_HOST_API_KEY or --no-auth.
ENV PATH=/opt/gym-host/bin:$PATH GYM_HOST_HOST=0.0.0.0 PYTHONUNBUFFERED=1
EXPOSE 8000
ENTRYPOINT ["gym-host"]
