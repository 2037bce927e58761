name: ignored
include: [../shared/queue.yaml]
services:
  billing:
    build: {target: prod}
    image: billing:$FROM_DOTENV-$OWN-$COMPOSE_PROJECT_NAME
    environment: [OWN]
    volumes: ["./rates:/rates", "ledger:/ledger"]
    secrets: [card]
volumes: {ledger: }
secrets: {card: {file: card.txt}}
