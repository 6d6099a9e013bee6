services:
  database:
    image: pgvector/pgvector:pg17
    environment:
      POSTGRES_PASSWORD: ${DB_PASSWORD:-${FALLBACK_PASSWORD:-local}}
    healthcheck:
      test: [CMD-SHELL, "pg_isready -U $${POSTGRES_USER:-postgres}"]
      interval: 1.5s
      timeout: 500ms
    volumes:
      - {type: volume, source: rows, target: /var/lib/postgresql/data}
  migrate:
    image: example/rag:1
    entrypoint: []
    command: alembic upgrade head
    depends_on: {database: {condition: service_healthy}}
  answer:
    image: example/rag:1
    depends_on:
      database: {condition: service_healthy}
      migrate: {condition: service_completed_successfully}
    x-gpu: nvidia:1
    gpus: all
volumes:
  rows:
