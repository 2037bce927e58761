# Deploy with DB_PASSWORD set: it travels encrypted, and the containers read it from a file. The volume makes
# the database wait for its node. The job brings the schema up to date before the web page starts.
name: database
services:
  db:
    image: postgres:17-alpine
    environment:
      POSTGRES_PASSWORD_FILE: /run/secrets/password
    secrets: [password]
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 5s
      start_period: 1m
    deploy:
      resources:
        reservations: {memory: 256M}
        limits: {memory: 512M}
  migrate:
    image: postgres:17-alpine
    command:
      - sh
      - -c
      - PGPASSWORD=$$(cat /run/secrets/password) psql -h db -U postgres -v ON_ERROR_STOP=1 -f /schema.sql
    secrets: [password]
    volumes: ["./schema.sql:/schema.sql:ro"]
    depends_on:
      db: {condition: service_healthy}
    deploy: {mode: replicated-job}
  admin:
    image: adminer:5
    ports: ["8081:8080"]
    depends_on:
      migrate: {condition: service_completed_successfully}
volumes:
  data:
secrets:
  password: {environment: DB_PASSWORD}
