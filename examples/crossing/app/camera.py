"""Stands in for a camera: a traffic light with some noise, as Motion JPEG."""

import io
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image, ImageDraw

COLOURS = ("red", "yellow", "green")


def picture(lamp: int, rng: np.random.Generator) -> Image.Image:
    scene = Image.new("RGB", (160, 120), "slategrey")
    draw = ImageDraw.Draw(scene)
    draw.rectangle((60, 5, 100, 115), "black")
    draw.ellipse((65, 10 + 35 * lamp, 95, 40 + 35 * lamp), COLOURS[lamp])
    return Image.fromarray(rng.normal(np.asarray(scene), 8).clip(0, 255).astype(np.uint8))


class Stream(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        rng = np.random.default_rng()
        with suppress(ConnectionError):
            while True:
                picture(int(time.time() / 2) % 3, rng).save(jpeg := io.BytesIO(), "JPEG")
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
                self.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")
                time.sleep(0.1)


if __name__ == "__main__":
    ThreadingHTTPServer(("", 8080), Stream).serve_forever()
