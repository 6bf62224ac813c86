# The service on PostgreSQL. `--profile gpu` adds a worker that tunes what runtimes miss.
name: moetune

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: moetune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that sets a new volume up listens on a socket alone.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, moetune]
      interval: 5s
      retries: 12
    restart: unless-stopped

  service:
    build:
      context: ..
      dockerfile: docker/service.Dockerfile
    environment:
      MOETUNE_DB: postgresql://moetune@postgres/moetune
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
      MOETUNE_TOKEN: ${MOETUNE_TOKEN:?set MOETUNE_TOKEN}
    ports:
      - ${MOETUNE_BIND:-127.0.0.1}:8000:8000
    depends_on:
      postgres:
        condition: service_healthy
    restart: unless-stopped

  worker:
    profiles: [gpu]
    build:
      context: ..
      dockerfile: docker/tuner.Dockerfile
    command: [worker, "http://service:8000"]
    init: true
    environment:
      MOETUNE_TOKEN: ${MOETUNE_TOKEN:?set MOETUNE_TOKEN}
    volumes:
      - worker:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    depends_on:
      service:
        condition: service_healthy
    restart: unless-stopped

volumes:
  postgres:
  worker:
