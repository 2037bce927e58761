"""Runs Compose files on fleets of small machines. The public surface is what `fogorch.client` exports."""

import os

# gRPC's own resolver skips the system's name services, so `pi.local` would fail. It reads this only once, and
# has no such option for a channel, so it is set before a program that imports us can make its first.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
