"""The bodies of the routes for trainers, in vLLM's shapes."""

import base64
import math
from typing import Any, Self

from pydantic import Field, model_validator

from tokenmill.errors import RequestError
from tokenmill.protocols.fields import Body

_MOST_RANKS = 1 << 16
_MOST_ITEMS = 1 << 36  # In one tensor.
_MOST_AXES = 8


class InitInfo(Body):
    """How to join a trainer's NCCL group: by the address of its store, or by the group's id."""

    master_address: str | None = Field(None, max_length=255, pattern=r"^[A-Za-z0-9_.:%-]+$")
    master_port: int | None = Field(None, ge=1, le=65535)
    nccl_unique_id_b64: str | None = Field(None, pattern=r"^[A-Za-z0-9+/]{171}=$")
    rank_offset: int = Field(ge=1, le=_MOST_RANKS)
    world_size: int = Field(ge=2, le=_MOST_RANKS)
    packed: bool = False
    packed_buffer_size_bytes: int = Field(1 << 30, ge=16, le=1 << 36)

    @property
    def unique_id(self) -> bytes:
        return base64.b64decode(self.nccl_unique_id_b64 or "")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rank_offset >= self.world_size:
            raise RequestError("rank_offset must be below world_size", "init_info")
        if bool(self.master_address and self.master_port) == bool(self.nccl_unique_id_b64):
            message = "give either master_address and master_port, or nccl_unique_id_b64"
            raise RequestError(message, "init_info")
        return self


class UpdateInfo(Body):
    """The tensors that the rank `src` is about to broadcast, in their order."""

    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[int]] = []
    src: int = Field(0, ge=0, le=_MOST_RANKS)
    packed: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.packed:  # Until 0.28, it was here.
            raise RequestError("packed is an old vLLM's; the trainer needs 0.35", "update_info")
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise RequestError("names, dtype_names and shapes differ in length", "update_info")
        for name, shape in zip(self.names, self.shapes, strict=True):
            is_odd = len(shape) > _MOST_AXES or min(shape, default=1) < 1
            if is_odd or math.prod(shape) > _MOST_ITEMS:
                raise RequestError(f"{name[:200]} has a shape that no weight has", "update_info")
        return self


class InitBody(Body):
    init_info: InitInfo


class UpdateBody(Body):
    update_info: UpdateInfo


class StartBody(Body):
    is_checkpoint_format: bool = True


class FinishBody(Body):
    weight_version: str | None = None
    baseline: Any = None


class VersionBody(Body):
    new_version: str


class FolderBody(Body):
    model_path: str = Field(min_length=1, max_length=1000, pattern=r"^[^\x00~][^\x00]*$")
    weight_version: str | None = None
