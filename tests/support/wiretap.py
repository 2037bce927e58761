"""What a thief has of a simulated node: its disk, and all that it was sent or has passed on."""

from fogorch.codec import wire
from fogorch.errors import FogorchError


class Wiretap:
    """`alter` is given each message of a stream on its way to the callee, and returns those to send."""

    def __init__(self, machine):
        self.machine, self.calls, self.alter = machine, [], lambda data: [data]
        self._seen = []
        router, peers = machine.agent.router, machine.agent.peers
        dispatch, call, open_ = router.dispatch, peers.call, router.open
        router.dispatch = lambda kind, caller, argument: self._note(
            kind, argument, dispatch(kind, caller, argument)
        )
        peers.call = lambda to, kind, argument, *more: self._note(
            kind, argument, call(to, kind, argument, *more)
        )

        async def tapped(kind, caller, opening):
            self._seen.append(wire.encode(opening))
            return _TappedPipe(await open_(kind, caller, opening), self)

        router.open = tapped

    def __contains__(self, text):
        rows = (row for table in self.machine.store.copy().values() for row in table.values())
        return any(text.encode() in data for data in (*self._seen, *map(wire.encode, rows)))

    def arguments_of(self, kind):
        return [argument for call, argument in self.calls if call is kind]

    async def _note(self, kind, argument, answering):
        self.calls.append((kind, argument))
        self._seen.append(wire.encode(argument))
        try:
            reply = await answering
        except FogorchError as error:
            self._seen.append(str(error).encode())
            raise
        self._seen.append(wire.encode(reply))
        return reply


class _TappedPipe:
    def __init__(self, pipe, tap):
        self._pipe, self._tap, self.close = pipe, tap, pipe.close

    async def send(self, data):
        self._tap._seen.append(data)
        for message in self._tap.alter(data):
            await self._pipe.send(message)

    async def receive(self):
        self._tap._seen.append(data := await self._pipe.receive())
        return data
