"""/v1/conversations."""

import time
from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import FastAPI, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from tokenmill.protocols.fields import Body, Json
from tokenmill.protocols.items import checked_metadata, new_id, page, read_items
from tokenmill.server.gate import Visitor
from tokenmill.server.responses import JsonResponse
from tokenmill.server.store import Shelf, Store


class ConversationBody(Body):
    items: list[Json] = []  # noqa: RUF012 (pydantic copies it)
    metadata: dict[str, str] = {}  # noqa: RUF012


class PageQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def read(self, shelf: Shelf, kind: str, id: str) -> Json:
        shelf.get(kind, id)
        items = shelf.page(id, self.after, self.limit + 1, rising=self.order == "asc")
        return page(items[: self.limit], has_more=len(items) > self.limit)


Page = Annotated[PageQuery, Query()]


def add_conversation_routes(app: FastAPI, store: Store) -> None:
    async def on_conversation(
        visit: Visitor, id: str, work: Callable[[Shelf, Json], Json]
    ) -> Response:
        reply = await store.run(
            visit.caller.tenant, lambda shelf: work(shelf, shelf.get("conversation", id))
        )
        return JsonResponse(reply)

    @app.post("/v1/conversations")
    async def create(visit: Visitor, body: ConversationBody | None = None) -> Response:
        body = body or ConversationBody()
        items, metadata = body.items, checked_metadata(body.metadata)
        conversation: Json = {
            "id": new_id("conv"),
            "object": "conversation",
            "created_at": int(time.time()),
            "metadata": metadata,
        }

        def work(shelf: Shelf) -> Json:
            shelf.add(conversation)
            shelf.append(conversation["id"], shelf.followed(read_items(items, "items")))
            return conversation

        return JsonResponse(await store.run(visit.caller.tenant, work))

    @app.get("/v1/conversations/{id}")
    async def get(visit: Visitor, id: str) -> Response:
        return await on_conversation(visit, id, lambda _, conversation: conversation)

    @app.post("/v1/conversations/{id}")
    async def update(visit: Visitor, id: str, body: ConversationBody) -> Response:
        def work(shelf: Shelf, conversation: Json) -> Json:
            if "metadata" in body.model_fields_set:
                conversation["metadata"] = checked_metadata(body.metadata)
            shelf.update(conversation)
            return conversation

        return await on_conversation(visit, id, work)

    @app.delete("/v1/conversations/{id}")
    async def delete(visit: Visitor, id: str) -> Response:
        def work(shelf: Shelf, _: Json) -> Json:
            shelf.delete(id)
            return {"id": id, "object": "conversation.deleted", "deleted": True}

        return await on_conversation(visit, id, work)

    @app.post("/v1/conversations/{id}/items")
    async def add_items(visit: Visitor, id: str, body: ConversationBody) -> Response:
        def work(shelf: Shelf, _: Json) -> Json:
            shelf.append(id, items := shelf.followed(read_items(body.items, "items")))
            return page(items, has_more=False)

        return await on_conversation(visit, id, work)

    @app.get("/v1/conversations/{id}/items")
    async def list_items(visit: Visitor, id: str, query: Page) -> Response:
        return await on_conversation(
            visit, id, lambda shelf, _: query.read(shelf, "conversation", id)
        )

    @app.get("/v1/conversations/{id}/items/{item}")
    async def get_item(visit: Visitor, id: str, item: str) -> Response:
        return await on_conversation(visit, id, lambda shelf, _: shelf.item(item, id))

    @app.delete("/v1/conversations/{id}/items/{item}")
    async def delete_item(visit: Visitor, id: str, item: str) -> Response:
        def work(shelf: Shelf, conversation: Json) -> Json:
            shelf.delete_item(item, id)
            return conversation

        return await on_conversation(visit, id, work)
