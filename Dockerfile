# The demo, as docker-compose.yml runs it.
FROM python:3.11.13-slim-bookworm

WORKDIR /opt/tripwatch
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt ".[otlp,prometheus]" \
    && useradd --create-home --uid 10001 tripwatch

USER 10001
WORKDIR /home/tripwatch
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["tripwatch"]
CMD ["demo", "--loop"]
