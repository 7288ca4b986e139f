"""`ane.embed` and `vector.*`: embeddings, and an exact search by cosine among those that an app has stored."""

import heapq
import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from harness_site.errors import Invalid
from harness_site.text import json_text
from mcp_gateway.capabilities.base import capability, data_folder, threads_of
from runs.toolkit import embedding
from runs.toolkit.tool import Args, Call, Tier

_BATCH_ROWS = 2_000

Numbers = Annotated[list[float], Meta(min_length=1, max_length=8_192)]
Text = Annotated[str, Meta(min_length=1, description="Only about its first 200 words count.")]


class EmbedArgs(Args):
    input: Text


class IdArgs(Args):
    id: Annotated[str, Meta(min_length=1, max_length=8_192)]


class StoreArgs(IdArgs):
    vector: Numbers
    metadata: Any = {}


class QueryArgs(Args):
    vector: Numbers | None = None
    text: Text | None = None
    k: Annotated[int, Meta(ge=1, le=1_000, description="How many to return.")] = 5


@capability("ane.embed", Tier.SAFE, read_only=True, tags=("vectorize",))
async def embed(call: Call, args: EmbedArgs, app: str) -> list[float]:
    """Turn text into its embedding, a vector of 384 numbers, with a model on this machine."""
    return [round(number, 6) for number in (await embedding.embed(args.input)).tolist()]


@capability("vector.store", Tier.CAUTION, tags=("index", "remember", "notes"))
async def store(call: Call, args: StoreArgs, app: str) -> dict[str, Any]:
    """Save a vector and its metadata under an id, replacing any existing one, so that vector.query can find it."""

    def work() -> None:
        with _transaction(app) as connection:
            connection.execute("BEGIN IMMEDIATE")
            row = (args.id, _unit(connection, args.vector).tobytes(), json_text(args.metadata))
            connection.execute("REPLACE INTO vectors VALUES (?, ?, ?)", row)

    await threads_of(app, "vector").run(work)
    return {"id": args.id, "stored": True}


@capability("vector.query", Tier.SAFE, read_only=True, tags=("semantic search", "nearest", "notes"))
async def query(call: Call, args: QueryArgs, app: str) -> list[dict[str, Any]]:
    """Find the stored items that are most similar in meaning to a text, or to a vector."""
    if (args.vector is None) == (args.text is None):
        raise Invalid("Give one of vector and text.", code="invalid_arguments")
    vector = args.vector or (await embedding.embed(args.text or "")).tolist()
    return await threads_of(app, "vector").run(_nearest, app, vector, args.k)


@capability("vector.delete", Tier.CAUTION, tags=("forget", "notes"))
async def delete(call: Call, args: IdArgs, app: str) -> dict[str, Any]:
    """Remove the stored vector that has this id."""

    def work() -> bool:
        with _transaction(app) as connection:
            return connection.execute("DELETE FROM vectors WHERE id = ?", [args.id]).rowcount > 0

    return {"id": args.id, "deleted": await threads_of(app, "vector").run(work)}


@contextmanager
def _transaction(app: str) -> Iterator[sqlite3.Connection]:
    """A separate file: a scan would block Harness's database, and `sql.*` can change anything in the app's."""
    with closing(sqlite3.connect(data_folder(app) / "vectors.sqlite3", timeout=30)) as connection, connection:
        connection.execute("CREATE TABLE IF NOT EXISTS vectors (id TEXT PRIMARY KEY, vector BLOB, metadata TEXT)")
        yield connection


def _unit(connection: sqlite3.Connection, numbers: list[float]) -> embedding.Vector:
    import numpy as np

    for (stored,) in connection.execute("SELECT length(vector) / 4 FROM vectors LIMIT 1").fetchall():
        if stored != len(numbers):
            raise Invalid(f"This vector has {len(numbers)} numbers, and those that are stored have {stored}.")
    if not 0 < (length := math.hypot(*numbers)) < math.inf:
        raise Invalid("A vector's numbers must be finite, and not all zero.")
    return np.array([number / length for number in numbers], dtype="<f4")


def _nearest(app: str, numbers: list[float], count: int) -> list[dict[str, Any]]:
    import numpy as np

    best: list[tuple[float, int]] = []
    with _transaction(app) as connection:
        connection.execute("BEGIN")
        target = _unit(connection, numbers)
        cursor = connection.execute("SELECT rowid, vector FROM vectors")
        while rows := cursor.fetchmany(_BATCH_ROWS):
            rowids, vectors = zip(*rows, strict=True)
            scores = np.einsum("rd,d->r", np.frombuffer(b"".join(vectors), "<f4").reshape(len(rows), -1), target)
            best = heapq.nlargest(count, [*best, *zip(scores.tolist(), rowids, strict=True)])
        return [
            {"id": id, "score": round(score, 5), "metadata": msgspec.json.decode(metadata)}
            for score, rowid in best
            for id, metadata in connection.execute("SELECT id, metadata FROM vectors WHERE rowid = ?", [rowid])
        ]
