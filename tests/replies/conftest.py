import pytest

from tests.support.messages import make_assistant_message, make_user_message


class CacheClient:
    """Sends requests at temperature 0. The provider numbers its replies, which distinguishes cached from new ones."""

    def __init__(self, agent):
        self.agent, self.api, self.daemon, self.provider = agent, agent.api, agent.daemon, agent.provider
        self.provider.reply = lambda upstream_request: make_assistant_message(f"Answer {upstream_request.number}.")

    async def __call__(self, messages="Name a color.", temperature=0, **options):
        """Send a request and store its `status`, `headers` and `body`. Return the cache tier, or None on a miss."""
        messages = [make_user_message(messages)] if isinstance(messages, str) else messages
        options |= {} if temperature is None else {"temperature": temperature}
        async with self.agent.post(messages, **options) as response:
            self.status, self.headers, self.body = response.status, response.headers, await response.read()
        await self.daemon.services.tasks.wait_until_idle()
        return response.headers.get("x-acs-cache")

    async def call_admin_api(self, method="GET", path=""):
        url, headers = f"{self.daemon.url}/admin/cache{path}", self.daemon.admin_headers
        async with self.agent.http_client.request(method, url, headers=headers) as response:
            return await response.json()


@pytest.fixture
def cache_client(agent):
    """A client that is parametrized over all APIs."""
    return CacheClient(agent)


@pytest.fixture
def chat_cache_client(chat):
    return CacheClient(chat)
