"""Writes a reply to the client's connection."""

from aiohttp import web

from acsd.proxy.reply_stream import ClientReply, TruncatedReplyError


async def relay_reply(request: web.Request, reply: ClientReply) -> web.StreamResponse:
    if isinstance(reply.body, bytes):
        return web.Response(status=reply.status, headers=reply.headers, body=reply.body)
    response = web.StreamResponse(status=reply.status, headers=reply.headers)
    await response.prepare(request)
    try:
        async for chunk in reply.body:
            await response.write(chunk)
    except TruncatedReplyError:
        # Closing without the terminating chunk signals the failure even to a client that reads no events.
        if request.transport:
            request.transport.close()
    return response
