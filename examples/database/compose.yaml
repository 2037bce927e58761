# No service asks to be placed, so both share a node and find each other by name. The volume makes the
# group wait for that node if it goes away.
name: database
services:
  db:
    image: postgres:17-alpine
    environment:
      POSTGRES_PASSWORD: ${DB_PASSWORD:?choose a password}
    volumes: ["data:/var/lib/postgresql/data"]
    deploy:
      resources:
        reservations: {memory: 256M}
        limits: {memory: 512M}
  admin:
    image: adminer:5
    ports: ["8081:8080"]
    depends_on: [db]
volumes:
  data:
