"""Makes the mock provider reject selected requests."""

from aiohttp import web


def reject_requests(agent, message, condition=lambda received: True, status=400):
    """Answer each request that satisfies `condition` with `status` and the error `message`."""

    async def handle_request(_):
        is_rejected = condition(agent.provider.last)
        return web.json_response(agent.api.build_error(message), status=status) if is_rejected else None

    agent.provider.override = handle_request
