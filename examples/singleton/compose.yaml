# Work that must never run twice, such as the controller of a valve. A node that is cut off stops it before
# another may start it, so it pauses for a while and never overlaps.
name: singleton
services:
  controller:
    image: ${BUSYBOX:-busybox:1.36}
    command: [sh, -c, "trap exit TERM; while :; do echo in charge with $$FOGORCH_FENCING_TOKEN; sleep 5 & wait; done"]
    x-fogorch:
      on_loss: fence
      radar: {cpu: 0, memory: 0}
