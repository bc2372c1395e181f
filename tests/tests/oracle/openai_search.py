"""Uses the toy embedder, reranker and vision model at OPENAI_BASE_URL through OpenAI's client."""

import base64
import io
from typing import Any

import openai
from PIL import Image

client = openai.OpenAI(max_retries=0)
assert [model.id for model in client.models.list()] == ["letters", "scorer", "sighted"]


def refuses(kind: type[openai.APIError], code: str, **request: Any) -> None:
    try:
        client.embeddings.create(**request)
    except kind as error:
        assert error.code == code, error
    else:
        raise AssertionError(f"{request} was taken")


def check_embeddings() -> None:
    # Left to itself, the client asks for base64 and decodes it.
    found = client.embeddings.create(model="letters", input=["aab", "c"], dimensions=3)
    assert [(it.index, it.embedding) for it in found.data] == [(0, [2, 1, 0]), (1, [0, 0, 1])]
    assert (found.model, found.usage.prompt_tokens, found.usage.total_tokens) == ("letters", 8, 8)
    ids = client.embeddings.create(model="letters", input=[256, 98, 257], encoding_format="float")
    assert ids.data[0].embedding == [0, 1, *[0] * 24]
    long = "a" * 99
    cut = client.embeddings.create(model="letters", input=long, extra_body={"truncate": True})
    assert cut.data[0].embedding[0] == 46 and cut.data[0].truncated == 53
    refuses(openai.BadRequestError, "context_length_exceeded", model="letters", input=long)
    refuses(openai.NotFoundError, "model_not_found", model="text-embedding-3-small", input="a")


def check_rerank() -> None:
    body = {"model": "scorer", "query": "x", "documents": ["b", "aa"]}
    results = client.post("/rerank", cast_to=object, body=body)["results"]
    assert [(it["index"], it["relevance_score"]) for it in results] == [(1, 197), (0, -2)]


def check_pictures() -> None:
    file = io.BytesIO()
    Image.linear_gradient("L").convert("RGB").save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    parts: Any = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]
    chat = client.chat.completions.create(
        model="sighted", messages=[{"role": "user", "content": parts}]
    )
    parts = [
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "input_text", "text": "?"},
    ]
    response = client.responses.create(model="sighted", input=[{"role": "user", "content": parts}])
    assert response.output_text == chat.choices[0].message.content == "Ok, café"
    assert response.usage.input_tokens == chat.usage.prompt_tokens > 17 * 4


check_embeddings()
check_rerank()
check_pictures()
