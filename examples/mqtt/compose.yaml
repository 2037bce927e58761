# A broker for a site's sensors, and a collector that keeps what they publish. No service asks to be placed, so
# both share a node. The volumes make the group wait for that node if it goes away.
name: mqtt
services:
  broker:
    image: eclipse-mosquitto:2
    ports: ["1883:1883"]
    volumes:
      - ./mosquitto.conf:/mosquitto/config/mosquitto.conf:ro
      - messages:/mosquitto/data
    healthcheck:
      test: [CMD, mosquitto_pub, -t, health, -n]
      interval: 10s
    x-fogorch:
      radar: {cpu: 1, memory: 1, net_in: 2}
  collector:
    image: telegraf:1.34-alpine
    user: "0:0" # A new volume belongs to root.
    entrypoint: [telegraf]
    depends_on:
      broker: {condition: service_healthy}
    volumes:
      - ./telegraf.conf:/etc/telegraf/telegraf.conf:ro
      - readings:/readings
volumes:
  messages:
  readings:
