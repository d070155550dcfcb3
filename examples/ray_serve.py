"""Serve embeddings over HTTP with Ray Serve. Requests that arrive together run as one ragged batch.

python examples/ray_serve.py    # starts the service, sends it some requests at once, and stops it
"""

import asyncio
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ray import serve
from ray_embed import TEXTS, Embedder, load_encoder
from ray_local import local_ray
from starlette.responses import JSONResponse

MOST_IN_A_BATCH = 32


# A batch can only be as large as the number of requests that a replica may hold.
@serve.deployment(max_ongoing_requests=2 * MOST_IN_A_BATCH, ray_actor_options={"num_cpus": 1})
class Embeddings:
    def __init__(self, engine, tokenizer):
        self.embedder = Embedder(engine, tokenizer)

    @serve.batch(max_batch_size=MOST_IN_A_BATCH, batch_wait_timeout_s=0.005)
    async def embed(self, texts):
        # An engine releases the GIL, so the next batch gathers while this one runs.
        vectors = await asyncio.to_thread(self.embedder.embed, texts)
        return [{"embedding": vector.tolist(), "batch_size": len(texts)} for vector in vectors]

    async def __call__(self, request):
        # A request is checked before it joins a batch, where its error would be everyone's.
        try:
            text = (await request.body()).decode()
        except UnicodeDecodeError:
            return JSONResponse({"error": "The body must be a text in UTF-8."}, status_code=400)
        return await self.embed(text)


def start(engine, tokenizer, port):
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    return serve.run(Embeddings.bind(engine, tokenizer))


def ask(body, port):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/", body)
        return json.load(connection.getresponse())


def main(port=8000):
    engine, tokenizer = load_encoder()
    with local_ray(), ThreadPoolExecutor(len(TEXTS)) as clients:
        start(engine, tokenizer, port)
        answers = list(clients.map(lambda text: ask(text.encode(), port), TEXTS))
        serve.shutdown()
    for text, answer in zip(TEXTS, answers):
        print(f"in a batch of {answer['batch_size']}: [{answer['embedding'][0]:+.4f}, ...]  {text}")


if __name__ == "__main__":
    main()
