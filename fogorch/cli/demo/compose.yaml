# Workers throw darts at a circle, and the collector turns their hits into an estimate of pi.
# The demo's agents run commands as local processes, so these services need no image.
name: pi
services:
  collector:
    command: ["${PYTHON}", "${PI}", collect, "${PORT}"]
    ports: ["127.0.0.1:${PORT}:${PORT}"]
    x-fogorch:
      radar: {cpu: 1, memory: 1, disk: 0, net_in: 2}
  worker:
    command: ["${PYTHON}", "${PI}", throw, "${PORT}"]
    deploy: {replicas: 6}
    x-fogorch:
      radar: {cpu: 3, memory: 2, disk: 0}  # Far more than it needs, as is usual.
