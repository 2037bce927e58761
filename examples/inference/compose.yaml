# A detector with a GPU to itself, as near to the camera as one can be found, and a relay on the same node that
# fetches the camera's stream only once. Set CAMERA to its address and DETECTOR to your image.
name: inference
services:
  detector:
    image: ${DETECTOR:-registry.example/detector:1.4}
    environment:
      STREAM: rtsp://relay:8554/camera
    shm_size: 256M
    deploy:
      placement:
        constraints: [node.accelerator.memory >= 4G]
      resources:
        reservations:
          devices:
            - {capabilities: [gpu], driver: nvidia, count: 1}
    x-fogorch:
      near: ${CAMERA:-10.1.2.7}:554
      radar: {cpu: 4, memory: 4, net_in: 4}
  relay:
    image: bluenviron/mediamtx:1.12.0
    environment:
      MTX_RTSPTRANSPORTS: tcp # A name carries only TCP from one group to another.
      MTX_PATHS_CAMERA_SOURCE: rtsp://${CAMERA:-10.1.2.7}:554/stream
    x-fogorch:
      beside: [detector]
      radar: {cpu: 2, net_in: 4, net_out: 4}
