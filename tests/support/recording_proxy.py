"""A proxy in front of real agents and controllers. It has their keys, and so can record every message."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from cryptography import x509

from fogorch.rpc import channels
from fogorch.security.identity import Identity, server_name
from fogorch.spec.addresses import Address


class Exchange(NamedTuple):
    caller: str
    callee: str
    call: str
    data: bytes
    """An argument, or a reply."""


class RecordingProxy:
    """`on_call` is told each call before it is passed on."""

    def __init__(self, credentials_of):
        self.heard = []
        self.on_call = lambda exchange: None
        self._credentials_of = credentials_of
        self._servers = []

    def cover(self, name, advertised, real):
        credentials = self._credentials_of(name)
        advertised, real = Address.parse(advertised), Address.parse(real)
        self._serve(name, advertised, real, mutual=True)
        if credentials.identity.signer:
            self._serve(name, advertised.join_endpoint, real.join_endpoint, mutual=False)

    def close(self):
        for server in self._servers:
            server.stop(None).wait()

    def _serve(self, name, advertised, real, mutual):
        pem = {part: text.encode() for part, text in self._credentials_of(name).to_pem().items()}

        def relay(path, data, context):
            caller, tls = "", grpc.ssl_channel_credentials(pem["authority"])
            if mutual:
                (certificate,) = context.auth_context()["x509_pem_cert"]
                caller = Identity.of(x509.load_pem_x509_certificate(certificate)).name
                tls = channels.mutual_tls(self._credentials_of(caller))
            exchange = Exchange(caller, name, path.rpartition("/")[2], data)
            self.heard.append(exchange)
            self.on_call(exchange)
            with grpc.secure_channel(str(real), tls, channels.channel_options(server_name(name))) as channel:
                try:
                    reply = channel.unary_unary(path)(data, timeout=context.time_remaining())
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())
            self.heard.append(exchange._replace(data=reply))
            return reply

        class AnyCall(grpc.GenericRpcHandler):
            def service(self, details):
                return grpc.unary_unary_rpc_method_handler(lambda *args: relay(details.method, *args))

        server = grpc.server(ThreadPoolExecutor(16), [AnyCall()])
        keys, authority = [(pem["key"], pem["certificate"])], pem["authority"] if mutual else None
        server.add_secure_port(str(advertised), grpc.ssl_server_credentials(keys, authority, mutual))
        server.start()
        self._servers.append(server)
