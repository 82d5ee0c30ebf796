"""A test client that sends Chat Completions messages in the format of any API."""

import json

from tests.support.messages import make_assistant_message

KEY = "sk-key-of-the-first-user"


class Agent:
    """Sends requests in the format of `api` to `daemon`, whose upstream is `provider`."""

    def __init__(self, api, daemon, provider, http_client):
        self.api, self.daemon, self.provider, self.http_client = api, daemon, provider, http_client

    def post(self, messages, session="one", key=KEY, headers=None, path=None, **fields):
        """Return aiohttp's request context manager for `messages`: a message list, or a body as dict or bytes."""
        body = self.api.build_request(messages, **fields) if isinstance(messages, list) else messages
        request_headers = {"content-type": "application/json", **self.api.build_auth_headers(key)}
        request_headers |= ({"x-session-key": session} if session else {}) | (headers or {})
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        path = path or self.api.get_path(body)
        return self.http_client.post(f"{self.daemon.url}/v1{path}", data=data, headers=request_headers)

    async def send_request(self, messages, session="one", **options):
        """Send `messages`, assert status 200, and return the request that the provider received.

        The reply's bytes are stored in `response_body`.
        """
        previous_count = len(self.provider.received)
        async with self.post(messages, session, **options) as response:
            self.response_body = await response.read()
        assert response.status == 200, self.response_body[:300]
        assert len(self.provider.received) > previous_count, "the call did not reach the provider"
        return self.provider.last

    async def send_conversation(self, messages, session="one", **options):
        """Send the prefix before each assistant message, then all of `messages`. Return the last upstream request."""
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                self.provider.reply = message
                await self.send_request(messages[:index], session, **options)
        self.provider.reply = make_assistant_message("ok")
        return await self.send_request(messages, session, **options)

    async def get_state(self, session=None):
        """Return the `/state` report of `session`, or of the latest album."""
        async with self.http_client.get(
            f"{self.daemon.url}/state", params={"session": session} if session else {}
        ) as response:
            return (await response.json())["state"]
