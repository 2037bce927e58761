# A camera watches a traffic light. The edge answers from its cache or asks the cloud, whose weights a federation
# trains. Results go by MQTT into the twin. docs/guides/serving.md has the commands.
name: crossing
x-python: &python
  image: ${IMAGE:-registry.example/fogorch:serve} # Python, with pip install '.[serve]' from a clone.
  entrypoint: [python, -m, fogorch]
  deploy: {replicas: 1}
services:
  camera:
    <<: *python
    entrypoint: [python, /app/camera.py]
    volumes: [./app:/app:ro]
    expose: [8080]
  edge:
    <<: *python
    command: >-
      serve http://cloud:8000 --cache --listen 0.0.0.0:8000
      --input http://camera:8080 --output mqtt://broker/fogorch/results/crossing
    ports: ["8000:8000"]
    x-fogorch:
      beside: [camera]
      radar: {cpu: 2, memory: 1, net_in: 3}
  cloud:
    <<: *python
    command: serve /app/light.py:Classifier --weights light --listen 0.0.0.0:8000
    environment: {FOGORCH_CONFIG: /run/secrets/key, FOGORCH_ZONE: ""}
    secrets: [key]
    volumes: [./app:/app:ro]
    expose: [8000]
    x-fogorch:
      apart_from: [camera]
  broker:
    image: eclipse-mosquitto:2
    user: "1883"
    command: [mosquitto, -c, /etc/broker.conf]
    volumes: [./broker.conf:/etc/broker.conf:ro]
    expose: [1883]
  twin:
    <<: *python
    command: twin --broker mqtt://broker --fleet --listen 0.0.0.0:8100
    environment: {FOGORCH_CONFIG: /run/secrets/key}
    secrets: [key]
    ports: ["8100:8100"]
secrets:
  key: {environment: VIEWER_KEY}
