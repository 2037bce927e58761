# One reader on every node that has the label sensor=yes, also on those that join later.
name: sensors
services:
  reader:
    image: ${BUSYBOX:-busybox:1.36}
    command: [sh, -c, "trap exit TERM; while :; do cat /proc/loadavg; sleep 10 & wait; done"]
    deploy:
      mode: global
      placement:
        constraints: [node.labels.sensor == yes]
    x-fogorch:
      radar: {cpu: 0, memory: 0}
