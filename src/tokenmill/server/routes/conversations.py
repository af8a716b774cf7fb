"""/v1/conversations."""

import time
from functools import partial
from typing import Annotated, Literal

from fastapi import FastAPI, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from tokenmill.frontend import preparation
from tokenmill.protocols.fields import Body, Json
from tokenmill.protocols.items import checked_metadata, new_id, page, read_items
from tokenmill.server.middleware import Ctx
from tokenmill.server.replies import JsonResponse, json_response
from tokenmill.server.serving import Serving
from tokenmill.server.state.transaction import Transaction
from tokenmill.server.store import Store, Work


class ConversationBody(Body):
    items: list[Json] = []  # noqa: RUF012 (pydantic copies it)
    metadata: dict[str, str] = {}  # noqa: RUF012


class PageQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def read(self, kind: str, id: str, transaction: Transaction) -> Json:
        return transaction.page(kind, id, self.after, self.limit, rising=self.order == "asc")


Page = Annotated[PageQuery, Query()]


def add_conversation_routes(app: FastAPI, serving: Serving, store: Store) -> None:
    async def read(ctx: Ctx, work: Work[Json]) -> Response:
        found = await store.read(ctx.caller.tenant, work, partial(serving.reserve_memory, ctx))
        return await json_response(found)

    async def new_items(ctx: Ctx, body: ConversationBody) -> list[Json]:
        serving.take_slot(ctx)
        items = await preparation.run(read_items, body.items, "items")
        reserve = partial(serving.reserve_memory, ctx)
        return await store.read(ctx.caller.tenant, lambda one: one.followed(items), reserve)

    @app.post("/v1/conversations")
    async def create(ctx: Ctx, body: ConversationBody | None = None) -> Response:
        body = body or ConversationBody()
        metadata = checked_metadata(body.metadata)
        items = await new_items(ctx, body)
        conversation: Json = {
            "id": new_id("conv"),
            "object": "conversation",
            "created_at": int(time.time()),
            "metadata": metadata,
        }

        def work(transaction: Transaction) -> Json:
            transaction.add(conversation)
            transaction.append(conversation["id"], items)
            return conversation

        return JsonResponse(await store.write(ctx.caller.tenant, work))

    @app.get("/v1/conversations/{id}")
    async def get(ctx: Ctx, id: str) -> Response:
        return await read(ctx, lambda one: one.get("conversation", id))

    @app.post("/v1/conversations/{id}")
    async def update(ctx: Ctx, id: str, body: ConversationBody) -> Response:
        def work(transaction: Transaction) -> Json:
            conversation = transaction.get("conversation", id)
            if "metadata" in body.model_fields_set:
                conversation["metadata"] = checked_metadata(body.metadata)
            transaction.update(conversation)
            return conversation

        return JsonResponse(await store.write(ctx.caller.tenant, work))

    @app.delete("/v1/conversations/{id}")
    async def delete(ctx: Ctx, id: str) -> Response:
        await store.delete(ctx.caller.tenant, lambda one: one.delete("conversation", id))
        return JsonResponse({"id": id, "object": "conversation.deleted", "deleted": True})

    @app.post("/v1/conversations/{id}/items")
    async def add_items(ctx: Ctx, id: str, body: ConversationBody) -> Response:
        items = await new_items(ctx, body)
        await store.write(ctx.caller.tenant, lambda one: one.add_items(id, items))
        return await json_response(page(items, has_more=False))

    @app.get("/v1/conversations/{id}/items")
    async def list_items(ctx: Ctx, id: str, query: Page) -> Response:
        return await read(ctx, partial(query.read, "conversation", id))

    @app.get("/v1/conversations/{id}/items/{item}")
    async def get_item(ctx: Ctx, id: str, item: str) -> Response:
        return await read(ctx, lambda one: one.item(item, id))

    @app.delete("/v1/conversations/{id}/items/{item}")
    async def delete_item(ctx: Ctx, id: str, item: str) -> Response:
        conversation = await store.delete(ctx.caller.tenant, lambda one: one.delete_item(item, id))
        return JsonResponse(conversation)
