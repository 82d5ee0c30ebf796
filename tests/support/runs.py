"""An agent that runs under `acsd run`, without the launcher."""

from tests.support.agent import Agent


class _RunAddress:
    """Stands in for the daemon of an Agent, with the run's prefix in its URL."""

    def __init__(self, daemon, path):
        self._daemon, self._path = daemon, path

    @property
    def url(self):
        return self._daemon.url + self._path


async def start_run(agent, run_id="r1", **parameters):
    """Register a run whose provider is that of `agent`, and return an Agent that calls the run's address."""
    daemon, query = agent.daemon, {"upstream": agent.provider.url, **parameters}
    url = f"{daemon.url}/admin/runs/{run_id}"
    async with agent.http_client.post(url, params=query, headers=daemon.admin_headers) as response:
        path = (await response.json())["path"]
    return Agent(agent.api, _RunAddress(daemon, path), agent.provider, agent.http_client)


async def end_run(agent, run_id="r1"):
    url = f"{agent.daemon.url}/admin/runs/{run_id}/end"
    async with agent.http_client.post(url, headers=agent.daemon.admin_headers) as response:
        assert response.status == 200
