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
from tokenmill.server.middleware import Visitor
from tokenmill.server.responses import JsonResponse
from tokenmill.server.serving import Served
from tokenmill.server.state.transaction import Transaction
from tokenmill.server.store import Store, Work


class ConversationBody(Body):
    items: list[Json] = []  # noqa: RUF012 (pydantic copies it)
    metadata: dict[str, str] = {}  # noqa: RUF012


class PageQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def read(self, transaction: Transaction, kind: str, id: str) -> Json:
        transaction.get(kind, id)
        return transaction.page(id, self.after, self.limit, rising=self.order == "asc")


Page = Annotated[PageQuery, Query()]


def add_conversation_routes(app: FastAPI, store: Store) -> None:
    served: Served = app.state.served

    async def read(visit: Visitor, work: Work[Json]) -> Json:
        return await store.read(visit.caller.tenant, work, partial(served.reserve, visit))

    async def new_items(visit: Visitor, body: ConversationBody) -> list[Json]:
        served.enter(visit)
        items = await preparation.run(read_items, body.items, "items")
        reserve = partial(served.reserve, visit)
        return await store.read(visit.caller.tenant, lambda one: one.followed(items), reserve)

    @app.post("/v1/conversations")
    async def create(visit: Visitor, body: ConversationBody | None = None) -> Response:
        body = body or ConversationBody()
        metadata = checked_metadata(body.metadata)
        items = await new_items(visit, body)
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

        return JsonResponse(await store.write(visit.caller.tenant, work))

    @app.get("/v1/conversations/{id}")
    async def get(visit: Visitor, id: str) -> Response:
        def work(transaction: Transaction) -> Json:
            return transaction.get("conversation", id)

        return await preparation.run(JsonResponse, await read(visit, work))

    @app.post("/v1/conversations/{id}")
    async def update(visit: Visitor, id: str, body: ConversationBody) -> Response:
        def work(transaction: Transaction) -> Json:
            conversation = transaction.get("conversation", id)
            if "metadata" in body.model_fields_set:
                conversation["metadata"] = checked_metadata(body.metadata)
            transaction.update(conversation)
            return conversation

        return JsonResponse(await store.write(visit.caller.tenant, work))

    @app.delete("/v1/conversations/{id}")
    async def delete(visit: Visitor, id: str) -> Response:
        await store.delete(
            visit.caller.tenant, lambda transaction: transaction.delete("conversation", id)
        )
        return JsonResponse({"id": id, "object": "conversation.deleted", "deleted": True})

    @app.post("/v1/conversations/{id}/items")
    async def add_items(visit: Visitor, id: str, body: ConversationBody) -> Response:
        items = await new_items(visit, body)

        def work(transaction: Transaction) -> Json:
            transaction.get("conversation", id)
            transaction.check_room(id, len(items))
            transaction.append(id, items)
            return page(items, has_more=False)

        return await preparation.run(JsonResponse, await store.write(visit.caller.tenant, work))

    @app.get("/v1/conversations/{id}/items")
    async def list_items(visit: Visitor, id: str, query: Page) -> Response:
        def work(transaction: Transaction) -> Json:
            return query.read(transaction, "conversation", id)

        return await preparation.run(JsonResponse, await read(visit, work))

    @app.get("/v1/conversations/{id}/items/{item}")
    async def get_item(visit: Visitor, id: str, item: str) -> Response:
        def work(transaction: Transaction) -> Json:
            transaction.get("conversation", id)
            return transaction.item(item, id)

        return await preparation.run(JsonResponse, await read(visit, work))

    @app.delete("/v1/conversations/{id}/items/{item}")
    async def delete_item(visit: Visitor, id: str, item: str) -> Response:
        def work(transaction: Transaction) -> Json:
            conversation = transaction.get("conversation", id)
            transaction.delete_item(item, id)
            return conversation

        return JsonResponse(await store.delete(visit.caller.tenant, work))
